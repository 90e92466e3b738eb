"""The sources of vllm_graft that run in vLLM's processes, and that the digest therefore covers."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

_FOLDERS = ("runtime", "adapters", "kernels")
_SUFFIXES = (".py", ".cu", ".cuh", ".json")
_BUILD_OUTPUT = "kernels/lib/"


def source_hashes(package_dir: Path) -> dict[str, str]:
    """Each source's SHA-256, in the order of their paths, which start with `vllm_graft/`."""
    names = (
        path.relative_to(package_dir).as_posix()
        for folder in _FOLDERS
        for path in (package_dir / folder).rglob("*")
        if path.suffix in _SUFFIXES
    )
    return {
        f"vllm_graft/{name}": hashlib.sha256((package_dir / name).read_bytes()).hexdigest()
        for name in sorted(names)
        if not (name.startswith(_BUILD_OUTPUT) or "/__pycache__/" in name or "/." in name)
    }


def name_differences(one: Mapping[str, str | None], other: Mapping[str, str | None]) -> str:
    """The first few paths whose hashes differ, in words. Empty if none does."""
    paths = sorted({path for path, _ in one.items() ^ other.items()})
    return ", ".join(paths[:3]) + (f" and {len(paths) - 3} more" if paths[3:] else "")
