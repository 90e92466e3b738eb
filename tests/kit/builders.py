"""Builds small kits and diffs."""

import difflib
import io
from collections.abc import Mapping
from pathlib import Path

EXTENDING_OVERRIDE = "from vllm._graft import run_stock\n\nrun_stock(globals())\nEXTENDED = True\n"


def write_files(root: Path, files: Mapping[str, str | bytes]) -> Path:
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def unified(path: str, old: str | None, new: str | None, context: int = 3) -> str:
    """A diff as git writes it, without the git header. None is a file that is not there."""
    lines = difflib.unified_diff(
        io.StringIO(old, newline="\n").readlines(),
        io.StringIO(new, newline="\n").readlines(),
        "/dev/null" if old is None else f"a/{path}",
        "/dev/null" if new is None else f"b/{path}",
        n=context,
    )
    no_newline = "\n\\ No newline at end of file\n"
    return "".join(line if line.endswith("\n") else line + no_newline for line in lines)
