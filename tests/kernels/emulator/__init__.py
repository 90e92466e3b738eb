"""Builds the kernels' own sources against the emulator in this folder."""

import functools
import subprocess
import tempfile
from pathlib import Path

from vllm_graft.kernels import build, library

_scratch = tempfile.TemporaryDirectory(prefix="graft-emulator-")


@functools.cache
def _compile():
    target = Path(_scratch.name, "emulated.so")
    unit = "".join(f'#include "{source}"\n' for source in build.sources())
    includes = [f"-I{Path(__file__).parent}", f"-I{build.SOURCE_ROOT / 'include'}"]
    flags = ["-std=c++20", "-O1", "-fno-strict-aliasing", "-shared", "-fPIC"]
    subprocess.run(
        ["g++", *flags, *includes, "-o", target, "-xc++", "-"], input=unit, text=True, check=True
    )
    return target


def load():
    library.load(_compile())
