"""Makes writes to the file system fail, through the interpreter's audit events."""

import errno
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from vllm_graft.install import transaction

_WRITES = {
    f"os.{name}"
    for name in ("rename", "link", "symlink", "mkdir", "remove", "rmdir", "chmod", "chown", "utime")
}
_SYNC = "graft.sync"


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

    def __call__(self, event: str, args: tuple) -> None:
        self.writes_left -= 1
        if self.struck and self.kind == "kill":
            raise Killed
        needs_space = event in ("open", "os.mkdir", "os.link", "os.symlink")
        if self.writes_left == -1 or (self.struck and self.kind == "full" and needs_space):
            _fail(errno.ENOSPC if self.kind == "full" else errno.EACCES, args[0])


_watchers: list[Callable[[str, tuple], None]] = []


def _audit(event: str, args: tuple) -> None:
    if _watchers and (
        event in _WRITES or event == _SYNC or (event == "open" and args[2] & os.O_CREAT)
    ):
        _watchers[0](event, args)


sys.addaudithook(_audit)


@contextmanager
def watching_writes(watcher: Callable[[str, tuple], None]) -> Iterator[None]:
    """A sync counts as a write, since that is where a disk may say that data did not fit."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transaction, "sync", lambda paths: sys.audit(_SYNC, paths))
        _watchers.append(watcher)
        try:
            yield
        finally:
            _watchers.clear()


@contextmanager
def fault_at(write: int, kind: str) -> Iterator[Fault]:
    fault = Fault(kind, write)
    with watching_writes(fault):
        yield fault


def written_paths(event: str, args: tuple) -> list[Path]:
    """The files and folders that a write would change."""
    named = [Path(arg) for arg in args[:2] if isinstance(arg, str | Path)] if event != _SYNC else []
    return named + [path.parent for path in named[event == "os.link" :]]


def read_only(path: Path):
    """As if the file or folder were immutable, which stops root too, and stops a rollback."""

    def watcher(event: str, args: tuple) -> None:
        if path in written_paths(event, args):
            _fail(errno.EPERM, path)

    return watching_writes(watcher)


def _fail(code: int, path: object) -> None:
    raise OSError(code, os.strerror(code), str(path))
