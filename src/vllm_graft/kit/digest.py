"""The one digest that names a kit on a release."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from vllm_graft.kit.model import Kit
from vllm_graft.kit.reader import PACKAGE_DIR, read_kit
from vllm_graft.kit.releases import release_of
from vllm_graft.kit.text import encode

_SOURCE_FOLDERS = ("runtime", "adapters", "kernels")
_SOURCE_SUFFIXES = (".py", ".cu", ".cuh", ".json")
_BUILD_OUTPUT = "kernels/lib/"


def kit_digest(kit_dir: Path, release: str) -> str:
    """The digest that `graft apply` would give this kit on `release`. Needs no install."""
    return digest_of(read_kit(kit_dir), release_of(release))


def digest_of(kit: Kit, release: str, package_dir: Path = PACKAGE_DIR) -> str:
    """Hash the release, its changes in order, and our sources that run in vLLM's processes."""
    parts = [("release", encode(release))]
    parts += [(change.name, change.content) for change in kit.changes_for(release)]
    parts += _sources(package_dir)
    digest = hashlib.sha256()
    for name, content in parts:
        digest.update(encode(name) + b"\0" + hashlib.sha256(content).digest())
    return f"sha256:{digest.hexdigest()}"


def _sources(package_dir: Path) -> Iterator[tuple[str, bytes]]:
    names = (
        path.relative_to(package_dir).as_posix()
        for folder in _SOURCE_FOLDERS
        for path in (package_dir / folder).rglob("*")
        if path.suffix in _SOURCE_SUFFIXES
    )
    for name in sorted(names):
        if not (name.startswith(_BUILD_OUTPUT) or "/__pycache__/" in name or "/." in name):
            yield f"vllm_graft/{name}", (package_dir / name).read_bytes()
