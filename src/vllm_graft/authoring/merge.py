"""Three-way merge of one file, by `git merge-file`."""

from __future__ import annotations

import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from vllm_graft.errors import refusal

_MARKER = re.compile(rb"^(<{7}|>{7})( .*|\r?)$", re.MULTILINE)
_MOST_CONFLICTS = 127


@dataclass(frozen=True)
class Side:
    """A version of a file, and what a conflict marker calls it."""

    label: str
    data: bytes


def can_merge() -> bool:
    return shutil.which("git") is not None


def merge(base: bytes, first: Side, second: Side) -> tuple[bytes, int]:
    """What both sides did to `base`, and the number of conflicts marked in it."""
    if base == first.data or first.data == second.data:
        return second.data, 0
    if base == second.data:
        return first.data, 0
    if any(b"\0" in data for data in (base, first.data, second.data)):
        return conflict(first, second), 1
    if not can_merge():
        hint = "install git (on Debian or Ubuntu: `apt-get install git`) and run the command again"
        raise refusal("a three-way merge needs git, which is not on PATH", hint)
    with tempfile.TemporaryDirectory(prefix="graft-") as folder:
        versions = {"first": first.data, "base": base, "second": second.data}
        for name, data in versions.items():
            Path(folder, name).write_bytes(data)
        labels = ["-L", first.label, "-L", "base", "-L", second.label]
        run = subprocess.run(
            ["git", "merge-file", "--stdout", *labels, *versions], cwd=folder, capture_output=True
        )
    if not 0 <= run.returncode <= _MOST_CONFLICTS or (run.returncode and not run.stdout):
        said = run.stderr.decode(errors="replace").strip()
        raise refusal(f"git merge-file failed: {said}", "check that `git --version` works")
    return run.stdout, run.returncode


def conflict(first: Side, second: Side) -> bytes:
    """Two whole versions between markers, where there are no lines to merge."""
    one, other = (s.data + b"\n" * (s.data[-1:] not in b"\n") for s in (first, second))
    opening, closing = (s.label.encode(errors="replace") for s in (first, second))
    return b"<<<<<<< %s\n%s=======\n%s>>>>>>> %s\n" % (opening, one, other, closing)


def marker_line(data: bytes, stock: bytes) -> int | None:
    """The line of the first conflict marker that is not part of the stock file."""
    left = next((m for m in _MARKER.finditer(data) if m[0] not in stock), None)
    return data.count(b"\n", 0, left.start()) + 1 if left else None
