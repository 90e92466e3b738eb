"""Waits until files and folders are on disk."""

from __future__ import annotations

import errno
import os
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
