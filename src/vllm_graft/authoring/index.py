"""Gets wheels through pip, so that the user's index, proxy and credentials apply."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib.machinery import PathFinder
from pathlib import Path
from urllib.parse import quote

from vllm_graft.errors import refusal
from vllm_graft.kit.releases import is_release, release_of

Announce = Callable[[str], None]

_BY_HAND = "pass the path of a vLLM wheel in place of the release"
_CHECK_PIP = f"check the release and `pip config list`, or {_BY_HAND}"
_NIGHTLY = (
    "PyPI has no nightly builds: in place of the release, pass its wheel, the folder that holds "
    "its vllm/, or `installed` where it is installed"
)
# A wheel is read and never run, so it need not suit this machine.
_LINUX = ("manylinux2014", "linux", *(f"manylinux_2_{minor}" for minor in range(17, 50)))
_ANY_WHEEL = (
    "--only-binary=:all:",
    "--ignore-requires-python",
    *(f"--platform={system}_{cpu}" for cpu in ("x86_64", "aarch64") for system in _LINUX),
)
_PIP_ERROR_LINES = 4


def wheel_of(release: str, announce: Announce) -> Path:
    """The release's wheel, downloaded once."""
    hint = _NIGHTLY if is_nightly(release) else _CHECK_PIP
    return _downloaded(f"vllm=={release}", f"vLLM {release}", _cache() / release, announce, hint)


def required_wheel(requirement: str, announce: Announce) -> Path:
    """The wheel of another package, such as `flashinfer-python==0.7.6`, downloaded once."""
    folder = _cache() / "neighbours" / quote(requirement, safe="=,")
    hint = "check `pip config list`, or pass a folder that holds vllm/ with that package beside it"
    return _downloaded(requirement, requirement, folder, announce, hint)


def _downloaded(requirement: str, what: str, folder: Path, announce: Announce, hint: str) -> Path:
    if cached := next(folder.glob("*.whl"), None):
        return cached
    announce(f"Downloading {what}")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".download-", dir=folder.parent) as scratch:
        download = ["download", "--no-deps", f"--dest={scratch}", requirement]
        _pip(download, f"download {what}", show=sys.stderr.isatty(), hint=hint)
        wheel = next(Path(scratch).glob("*.whl"), None)
        if wheel is None:
            raise refusal(f"pip saved no wheel of {what}", hint)
        folder.mkdir(exist_ok=True)
        return wheel.replace(folder / wheel.name)


def is_cached(release: str) -> bool:
    return any((_cache() / release).glob("vllm-*.whl"))


def is_nightly(release: str) -> bool:
    return ".dev" in release


def latest_release() -> str:
    listing = _pip(["index", "versions", "vllm"], "list vLLM's releases", show=False)
    newest = re.search(r"^vllm \((\S+)\)", listing, re.MULTILINE)
    if not newest or not is_release(release_of(newest[1])):
        raise refusal("pip did not name vLLM's newest release", "pass a release, such as 0.35.0")
    return release_of(newest[1])


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vllm-graft/wheels"


def _pip(arguments: list[str], purpose: str, *, show: bool, hint: str = _CHECK_PIP) -> str:
    """With `show`, pip draws its progress on our standard error."""
    run = subprocess.run(
        [*_pip_command(), *arguments, *_ANY_WHEEL, "--disable-pip-version-check"],
        stdin=None if show else subprocess.DEVNULL,
        stdout=sys.stderr if show else subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    )
    if run.returncode:
        said = "".join(
            f"\n  {_short(line)}" for line in run.stderr.splitlines()[-_PIP_ERROR_LINES:]
        )
        raise refusal(f"pip could not {purpose}{said}", hint)
    return run.stdout or ""


def _pip_command() -> list[str]:
    # Not importlib.util.find_spec: asked for pip, setuptools' hook breaks setuptools' own import.
    if PathFinder.find_spec("pip"):
        return [sys.executable, "-m", "pip"]
    if program := shutil.which("pip") or shutil.which("pip3"):
        return [program]
    hint = f"install it with `uv pip install pip` or `python3 -m ensurepip`, or {_BY_HAND}"
    raise refusal("downloading a release needs pip, which is missing", hint)


def _short(line: str) -> str:
    """pip lists every release that it knows on one line. The newest are at its end."""
    return line if len(line) <= 240 else f"{line[:130]} ... {line[-100:]}"
