"""Compiles the target's kernels, if it has any on this release.

The Dockerfile runs this before the kit and the rest of the package are copied in, so it may import
only `targets` and `vllm_graft.kernels.build`.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

from vllm_graft.kernels import build
from vllm_graft.stage.targets import TargetError, find_target


def compile_kernels(name: str, release: str, compiled: Path | None) -> str:
    """`compiled` may hold a library from an earlier run, which is used if its sources are ours."""
    target = find_target(name, release)
    if not target.kernels:
        return f"the target {name} has no kernels on vLLM {release}"
    if target.arch != build.HOPPER:
        raise TargetError(f"{name} asks for kernels on {target.arch}; ours need {build.HOPPER}")
    if compiled and (earlier := compiled / build.library_name(target.arch)).exists():
        _require_ours(earlier)
        build.DEFAULT_FOLDER.mkdir(exist_ok=True)
        shutil.copyfile(earlier, build.DEFAULT_FOLDER / earlier.name)
        (build.DEFAULT_FOLDER / earlier.name).chmod(0o755)
        return f"{build.build(target.arch)}, copied from {compiled}"
    return str(build.build(target.arch))


def _require_ours(library: Path) -> None:
    # In a process of its own, because loading a library that was cut short can crash it.
    load = [sys.executable, "-c", f"import ctypes; ctypes.CDLL({str(library.absolute())!r})"]
    names_itself = f"\0{library.name}\0".encode() in library.read_bytes()
    if not names_itself or subprocess.run(load, capture_output=True).returncode:
        raise build.BuildError(
            f"{library} is damaged, or is not the library that its name says. "
            "Delete it, or leave out --compiled."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", required=True)
    parser.add_argument("--release", required=True)
    parser.add_argument("--compiled", type=Path, metavar="DIR")
    options = parser.parse_args()
    try:
        print(compile_kernels(options.target, options.release, options.compiled))
    except (TargetError, build.BuildError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
