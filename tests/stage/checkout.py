"""Runs this checkout's scripts, and makes copies of it to edit."""

import os
import re
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DEFAULT_RELEASE = re.search(r"^ARG VLLM_VERSION=(.*)", (ROOT / "Dockerfile").read_text(), re.M)[1]
VERSION = re.search(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.M)[1]


def run(*command: str | Path, cwd: Path = ROOT, **variables: str):
    """The finished process, with both streams in `stdout`. No outer make's settings reach it."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("MAKE", "GRAFT_"))}
    return subprocess.run(
        command,
        cwd=cwd,
        env=inherited | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def copy_checkout(target: Path) -> Path:
    """Only what a wheel is built from."""
    for folder in ("src", "patches", "vendor_overrides"):
        litter = shutil.ignore_patterns("__pycache__", "*.egg-info")
        shutil.copytree(ROOT / folder, target / folder, ignore=litter)
    for file in ("pyproject.toml", "setup.py", "graft.lock"):
        shutil.copy(ROOT / file, target)
    return target
