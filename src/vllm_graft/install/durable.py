"""Waits until files and folders are on disk."""

from __future__ import annotations

import errno
import os
import stat
import threading
from collections.abc import Sequence
from pathlib import Path

# A file system commits the syncs that wait together in one write to its journal.
_AT_ONCE = 16
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.EACCES)


def sync(paths: Sequence[Path]) -> None:
    """Raise if the disk refuses what was written. A path that is gone needs no sync."""
    errors: list[BaseException] = []

    def work(share: Sequence[Path]) -> None:
        try:
            for path in share:
                _sync(path)
        except BaseException as error:
            errors.append(error)

    shares = [paths[first::_AT_ONCE] for first in range(min(len(paths), _AT_ONCE))]
    threads = []
    for share in shares[1:]:
        thread = threading.Thread(target=work, args=[share])
        try:
            thread.start()
            threads.append(thread)
        except RuntimeError:  # An old container runtime forbids threads.
            work(share)
    work(shares[0] if shares else ())
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]


def replace_file(path: Path, content: bytes) -> None:
    """Write one of a kit's files by rename. A symlink stays one, and a file keeps its mode."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.graft-{os.getpid()}")
    try:
        with draft.open("wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        if path.exists():
            draft.chmod(stat.S_IMODE(path.stat().st_mode))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(path: Path) -> None:
    """Clear what `replace_file` left if it was killed."""
    path = path.resolve()
    for sibling in path.parent.glob(".*.graft-*"):
        if sibling.name.startswith(f".{path.name}.graft-"):
            sibling.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except FileNotFoundError:
        return
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise
