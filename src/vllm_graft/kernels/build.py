"""Compiles the kernels into one shared library. It needs nvcc, and neither a GPU nor torch."""

import argparse
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

SOURCE_ROOT = Path(__file__).resolve().parent
DEFAULT_FOLDER = SOURCE_ROOT / "lib"
HOPPER = "sm_90a"


class BuildError(Exception):
    """nvcc is missing, or it failed."""


def sources() -> list[Path]:
    return sorted(SOURCE_ROOT.glob("*/*.cu"))


def library_name(arch: str = HOPPER) -> str:
    """The name holds a hash of the sources, so a library built from others is never loaded."""
    digest = hashlib.sha256()
    for path in [*sources(), *sorted(SOURCE_ROOT.glob("*/*.cuh")), Path(__file__)]:
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return f"libgraft-{arch}-{digest.hexdigest()[:16]}.so"


def find_nvcc() -> Path:
    for nvcc in _nvcc_candidates():
        if os.access(nvcc, os.X_OK):
            return nvcc
    raise BuildError(
        "nvcc is not under CUDA_HOME, on PATH or in this Python environment. "
        "Install the CUDA toolkit (12.3 or later), or set CUDA_HOME to it."
    )


def _nvcc_candidates() -> Iterator[Path]:
    if home := os.environ.get("CUDA_HOME"):
        yield Path(home, "bin", "nvcc")
    if on_path := shutil.which("nvcc"):
        yield Path(on_path)
    wheels = importlib.util.find_spec("nvidia")
    for folder in (wheels.submodule_search_locations or []) if wheels else []:
        yield from sorted(Path(folder).glob("cu*/bin/nvcc"), reverse=True)


def build(arch: str = HOPPER, folder: Path = DEFAULT_FOLDER) -> Path:
    """Builds the library unless it is there already, and removes those of other sources."""
    library = folder / library_name(arch)
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            partial = Path(scratch, library.name)
            _compile(arch, partial)
            partial.replace(library)
    for outdated in set(folder.glob(f"libgraft-{arch}-*.so")) - {library}:
        outdated.unlink(missing_ok=True)
    return library


def _compile(arch: str, library: Path) -> None:
    nvcc = find_nvcc()
    command = [
        str(nvcc),
        "-std=c++17",
        "-O3",
        "--expt-relaxed-constexpr",
        "--threads=0",
        f"-gencode=arch={arch.replace('sm_', 'compute_')},code={arch}",
        f"-I{SOURCE_ROOT / 'include'}",
        f"-L{nvcc.parent.parent / 'lib'}",  # Where NVIDIA's wheels keep the static runtime.
        "-shared",
        "-Xcompiler=-fPIC",
        f"-Xlinker=-soname={library.name}",  # So that a copy shows what it was built from.
        f"-o={library}",
        *map(str, sources()),
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise BuildError(f"{nvcc} failed:\n{result.stdout}{result.stderr}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m vllm_graft.kernels.build", description=__doc__)
    parser.add_argument("--arch", choices=[HOPPER], default=HOPPER)
    parser.add_argument("--output", type=Path, default=DEFAULT_FOLDER, metavar="DIR")
    arguments = parser.parse_args()
    try:
        print(build(arguments.arch, arguments.output))
    except (BuildError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
