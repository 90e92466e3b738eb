"""Imports every module that the kit changed, so that a broken one fails the build, not a server."""

import argparse
import ctypes
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Collection
from pathlib import Path

from vllm_graft.install import install_at, status
from vllm_graft.kit.stack import read_stack
from vllm_graft.stage.targets import find_target

# How an extension module fails without NVIDIA's driver: in the loader's words, and in vLLM's.
_DRIVER = "libcuda.so.1"
_NO_DRIVER = (f"{_DRIVER}: cannot open", "requires the CUDA flash attention extensions")


def check_file(path: Path, module: str | None, absent: Collection[str]) -> str:
    """Imports the file as `module`, or byte-compiles it and says why that is all. Else raises."""
    compile(path.read_bytes(), path, "exec", dont_inherit=True)
    if module is None:
        return "byte-compiled"
    try:
        spec = importlib.import_module(module).__spec__
    except ImportError as error:
        package = (error.name or "").partition(".")[0]
        if isinstance(error, ModuleNotFoundError) and error.name == package and package in absent:
            return f"byte-compiled, NOT imported: it needs {package}, which is declared absent"
        if any(words in str(error) for words in _NO_DRIVER) and not _has_driver():
            return "byte-compiled, NOT imported: it needs the NVIDIA driver, and there is none"
        raise
    if spec and spec.origin and Path(spec.origin).resolve() != path.resolve():
        raise ImportError(f"{module} came from {spec.origin}, and the kit changed {path}")
    return "imported"


def _has_driver() -> bool:
    try:
        ctypes.CDLL(_DRIVER)
    except OSError:
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kit", action="append", required=True)
    parser.add_argument("--site", type=Path, required=True)
    parser.add_argument("--target", required=True)
    parser.add_argument("--absent", default="", help="more absent packages, separated by commas")
    options = parser.parse_args()
    install = install_at(options.site)
    target = find_target(options.target, install.release)
    absent = {*target.absent, *options.absent.replace(",", " ").split()}

    # Looked for and not imported: DeepEP's extension needs the NVIDIA driver.
    for package in target.requires:
        if importlib.util.find_spec(package):
            print(f"  {package}: present")
        elif package in absent:
            print(f"  {package}: NOT present, and declared absent")
        else:
            sys.exit(
                f"error: the target {options.target} requires {package}, which is not installed\n"
                f"hint: use a base that has it; or pass --absent {package}, or ABSENT={package} "
                "to make"
            )

    found = status(install, read_stack(options.kit), print)
    if found.state != "applied":
        sys.exit(f"error: the install is {found.state}; `graft status` says more")
    for file in found.files:
        path = options.site / file.path
        if path.suffix != ".py" or not path.exists():
            continue
        try:
            print(f"  {file.path}: {check_file(path, file.module, absent)}", flush=True)
        except (Exception, SystemExit):
            traceback.print_exc()
            sys.exit(
                f"error: cannot import {file.path}\n"
                "hint: correct the kit; or, for a package missing by design, pass --absent NAME"
            )


if __name__ == "__main__":
    main()
