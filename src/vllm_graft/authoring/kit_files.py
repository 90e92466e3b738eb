"""The one place where add, capture and rebase write to a kit: every file, or none."""

from __future__ import annotations

import base64
import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from vllm_graft.errors import refusal
from vllm_graft.install.operations import Warn

JOURNAL = ".graft-journal"

Writes = dict[str, bytes | None]
"""New content by path in the kit, in the order to write it. None deletes the file."""


@contextmanager
def editing(root: Path, warn: Warn) -> Iterator[None]:
    """Hold the kit's lock, having taken back what a killed run half wrote."""
    descriptor = os.open(root, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            warn(f"waiting for another run of graft on {root}")
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        if (root / JOURNAL).exists():
            warn("recovering the kit from an interrupted run")
            _recover(root)
        yield
    finally:
        os.close(descriptor)


def commit(root: Path, writes: Mapping[str, bytes | None]) -> None:
    """The caller is `editing` the kit."""
    journal = {name: [to_text(_read(root / name)), to_text(new)] for name, new in writes.items()}
    try:
        replace_file(root / JOURNAL, json.dumps(journal).encode())
        for name, content in writes.items():
            _put(root, name, content)
    except BaseException:
        # If this fails too, the journal stays and the next run finishes the job.
        with suppress(OSError):
            _recover(root)
        raise
    (root / JOURNAL).unlink()


def replace_file(path: Path, content: bytes) -> None:
    """Write by rename. A symlink stays one, and a file keeps its mode."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft_of(path)
    try:
        with draft.open("wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def to_text(content: bytes | None) -> str | None:
    """A file's content as JSON can hold it."""
    return None if content is None else base64.b64encode(content).decode()


def from_text(text: str | None) -> bytes | None:
    return None if text is None else base64.b64decode(text)


def _recover(root: Path) -> None:
    """Undo a half-written set of files, unless someone has built on it since."""
    try:
        journal = json.loads((root / JOURNAL).read_bytes())
        steps = [(name, from_text(old), from_text(new)) for name, (old, new) in journal.items()]
        if any(os.path.isabs(name) or ".." in name.split("/") for name in journal):
            raise ValueError
    except (ValueError, TypeError, AttributeError):
        hint = "delete it, then check the kit with `graft apply --dry-run`"
        raise refusal("this file is damaged", hint, file=JOURNAL) from None
    found = {name: _read(root / name) for name in journal}
    finished = all(found[name] == new for name, _, new in steps)
    if not finished and all(found[name] in (old, new) for name, old, new in steps):
        for name, old, _ in reversed(steps):
            _draft_of((root / name).resolve()).unlink(missing_ok=True)
            if old is None or found[name] != old:
                _put(root, name, old)
    (root / JOURNAL).unlink()


def _put(root: Path, name: str, content: bytes | None) -> None:
    if content is not None:
        replace_file(root / name, content)
        return
    (root / name).unlink(missing_ok=True)
    # An empty release folder would make the kit accept that release, with no changes.
    for folder in Path(name).parents[:-2]:
        with suppress(OSError):
            (root / folder).rmdir()


def _read(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.new")
