"""Makes the Nth write to the file system fail, through the interpreter's audit events."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_WRITES = {
    f"os.{name}" for name in ("rename", "link", "symlink", "mkdir", "remove", "rmdir", "chmod")
}


class Killed(BaseException):
    """Stands for SIGKILL: from the write that raises it on, no write succeeds."""


@dataclass
class Fault:
    """`kind` is `kill`, `full` (nothing new fits from then on) or `denied` (one write fails)."""

    kind: str
    writes_left: int

    @property
    def struck(self) -> bool:
        return self.writes_left < 0


_armed: list[Fault] = []


def _audit(event: str, args: tuple) -> None:
    if not _armed:
        return
    creates = event == "open" and bool(args[2] & os.O_CREAT)
    if not (creates or event in _WRITES):
        return
    fault = _armed[0]
    fault.writes_left -= 1
    if fault.struck and fault.kind == "kill":
        raise Killed
    needs_space = creates or event in ("os.mkdir", "os.link", "os.symlink")
    if fault.writes_left == -1 or (fault.struck and fault.kind == "full" and needs_space):
        code = errno.ENOSPC if fault.kind == "full" else errno.EACCES
        raise OSError(code, os.strerror(code), str(args[0]))


sys.addaudithook(_audit)


@contextmanager
def fault_at(write: int, kind: str) -> Iterator[Fault]:
    _armed.append(Fault(kind, write))
    try:
        yield _armed[0]
    finally:
        _armed.clear()
