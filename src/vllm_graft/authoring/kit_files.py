"""The one place where add, capture and rebase write to a kit: every file, or none."""

from __future__ import annotations

import base64
import fcntl
import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from vllm_graft.errors import GraftError, refusal
from vllm_graft.install.durable import remove_drafts, replace_file
from vllm_graft.install.operations import Warn
from vllm_graft.kit import Kit, read_kit
from vllm_graft.kit.folders import KIT_JOURNAL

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
        remove_drafts(root / KIT_JOURNAL)
        if (root / KIT_JOURNAL).exists():
            warn("recovering the kit from an interrupted run")
            _recover(root, keep_finished=True)
        yield
    finally:
        os.close(descriptor)


def commit(root: Path, writes: Mapping[str, bytes | None], verify: Callable[[Kit], None]) -> None:
    """`verify` gets the kit as it then reads, and raises to undo it. The caller is `editing`."""
    files = {name: [to_text(_read(root / name)), to_text(new)] for name, new in writes.items()}
    folders = {str(f) for name in writes for f in Path(name).parents if not (root / f).exists()}
    journal = {"files": files, "new_folders": sorted(folders, reverse=True)}
    try:
        replace_file(root / KIT_JOURNAL, json.dumps(journal).encode())
        for name, content in writes.items():
            _put(root, name, content)
        verify(read_kit(root, while_writing=True))
    except BaseException:
        # If this fails too, the journal stays and the next run finishes the job.
        with suppress(OSError):
            _recover(root, keep_finished=False)
        raise
    (root / KIT_JOURNAL).unlink()
    for name in (name for name, content in writes.items() if content is None):
        with suppress(OSError):
            for folder in Path(name).parents[:-2]:
                (root / folder).rmdir()


def commit_draft(draft: Kit, writes: Mapping[str, bytes | None]) -> None:
    """Write the files that make the kit into `draft`."""

    def verify(found: Kit) -> None:
        if {*found.overrides} != {*draft.overrides} or _in_order(found) != _in_order(draft):
            raise misread()

    commit(draft.root, writes, verify)


def misread() -> GraftError:
    return refusal(
        "with the new files, the kit's folder would be read in another way",
        "move its diffs into patches/ and its modules into vendor_overrides/vllm/",
    )


def to_text(content: bytes | None) -> str | None:
    """A file's content as JSON can hold it."""
    return None if content is None else base64.b64encode(content).decode()


def from_text(text: str | None) -> bytes | None:
    return None if text is None else base64.b64decode(text)


def _recover(root: Path, *, keep_finished: bool) -> None:
    """Undo a half-written set of files, unless someone has built on it since."""
    try:
        journal = json.loads((root / KIT_JOURNAL).read_bytes())
        files, folders = journal["files"], journal["new_folders"]
        steps = [(name, from_text(old), from_text(new)) for name, (old, new) in files.items()]
        if any(os.path.isabs(name) or ".." in name.split("/") for name in (*files, *folders)):
            raise ValueError
    except (ValueError, LookupError, TypeError, AttributeError):
        hint = "delete it, then check the kit with `graft apply --dry-run`"
        raise refusal("this file is damaged", hint, file=KIT_JOURNAL) from None
    found = {name: _read(root / name) for name in files}
    finished = keep_finished and all(found[name] == new for name, _, new in steps)
    if not finished and all(found[name] in (old, new) for name, old, new in steps):
        for name, old, _ in reversed(steps):
            remove_drafts(root / name)
            if found[name] != old:
                _put(root, name, old)
        # An empty release folder would make the kit accept that release, with no changes.
        for folder in folders:
            with suppress(OSError):
                (root / folder).rmdir()
    (root / KIT_JOURNAL).unlink()


def _in_order(kit: Kit) -> list[tuple[str, str]]:
    diffs = sorted(kit.diffs, key=lambda diff: diff.release or "")
    return [(diff.name, diff.sha256) for diff in diffs]


def _put(root: Path, name: str, content: bytes | None) -> None:
    if content is None:
        (root / name).unlink(missing_ok=True)
    else:
        replace_file(root / name, content)


def _read(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None
