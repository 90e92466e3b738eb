"""Programs that only these tests need, kept out of the environment that serves."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

# What else they import, vLLM has brought.
RAY = ("ray==2.61.0", "msgpack==1.2.4")
SCHEMAS = ("check-jsonschema==0.40.0", "kubernetes-validate==1.37.0", "importlib-resources==7.1.0")


def install(packages: tuple[str, ...], folder: Path) -> Path:
    uv = shutil.which("uv") or pytest.skip(f"needs uv to install {packages[0]}: run `make test`")
    options = ["--quiet", "--no-deps", "--python", sys.executable, "--target", folder]
    subprocess.run([uv, "pip", "install", *options, *packages], check=True)
    return folder
