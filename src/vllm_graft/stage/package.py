"""Builds vllm-graft from a checkout and installs it beside vLLM, with no network.

The wheel is unpacked here because no installer fits every host: a uv environment has no pip, other
hosts have no uv, and `pip install --target --upgrade` deletes other packages' programs.
"""

import argparse
import base64
import configparser
import csv
import hashlib
import importlib.metadata
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

_BUILD = "import sys; from setuptools import build_meta; build_meta.build_wheel(sys.argv[1])"
# The first two lines are both shell and Python: `#!PATH` breaks on a long path or a space.
_LAUNCHER = """\
#!/bin/sh
'''exec' {python} "$0" "$@"
' '''
import sys
from {module} import {function}
sys.exit({function}())
"""


class BuildError(Exception):
    """setuptools could not build the wheel."""


def build_wheel(checkout: Path, scratch: Path) -> Path:
    """Writes nothing into the checkout, which may be read-only."""
    config = scratch / "build.cfg"
    config.write_text(f"[build]\nbuild_base = {scratch}/build\n[egg_info]\negg_base = {scratch}\n")
    build = subprocess.run(
        [sys.executable, "-B", "-c", _BUILD, str(scratch)],
        cwd=checkout,
        env=os.environ | {"DIST_EXTRA_CONFIG": str(config)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if build.returncode:
        raise BuildError(
            f"{build.stdout}\nerror: could not build the wheel. "
            f"That needs setuptools 70.1 or later in {sys.executable}."
        )
    (wheel,) = scratch.glob("*.whl")
    return wheel


def install_wheel(wheel: Path, site: Path) -> importlib.metadata.Distribution:
    """Replaces any earlier install in `site`, and leaves one that pip and uv can uninstall."""
    _uninstall(site)
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    (info,) = site.glob("vllm_graft-*.dist-info")
    installer = info / "INSTALLER"
    installer.write_text("patch_ops.sh\n")
    added = [installer, *_write_launchers(info, _programs_folder(site))]
    with (info / "RECORD").open("a", newline="") as record:
        csv.writer(record, lineterminator="\n").writerows(_record_row(path, site) for path in added)
    return importlib.metadata.Distribution.at(info)


def _uninstall(site: Path) -> None:
    for info in site.glob("vllm_graft-*.dist-info"):
        for file in importlib.metadata.Distribution.at(info).files or ():
            (site / file).unlink(missing_ok=True)
        shutil.rmtree(info)
    # Compiled kernels and bytecode are in no RECORD.
    if (site / "vllm_graft").exists():
        shutil.rmtree(site / "vllm_graft")


def _programs_folder(site: Path) -> Path:
    own_sites = {Path(sysconfig.get_path(name)).resolve() for name in ("purelib", "platlib")}
    return Path(sysconfig.get_path("scripts")) if site.resolve() in own_sites else site / "bin"


def _write_launchers(info: Path, folder: Path) -> list[Path]:
    entry_points = configparser.ConfigParser()
    entry_points.read(info / "entry_points.txt")
    folder.mkdir(exist_ok=True)
    launchers = []
    for name, reference in entry_points["console_scripts"].items():
        module, function = reference.split(":")
        launcher = folder / name
        launcher.unlink(missing_ok=True)
        launcher.write_text(
            _LAUNCHER.format(python=shlex.quote(sys.executable), module=module, function=function)
        )
        launcher.chmod(0o755)
        launchers.append(launcher)
    return launchers


def _record_row(path: Path, site: Path) -> tuple[str, str, int]:
    content = path.read_bytes()
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
    return os.path.relpath(path, site), f"sha256={digest}", len(content)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("site", type=Path)
    options = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            installed = install_wheel(build_wheel(options.checkout, Path(scratch)), options.site)
    except BuildError as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(f"error: could not install into {options.site}: {error}")
    print(f"vllm-graft {installed.version} is in {options.site}")


if __name__ == "__main__":
    main()
