"""What the planner tells the user of a change: records, which read as their text."""

from __future__ import annotations

from typing import Any


class HunkNote(str):
    """`hunk` is None if it is about a whole file. `offset` is how far the hunk has moved."""

    path: str
    hunk: int | None
    offset: int | None

    def __new__(
        cls, text: str, path: str = "", hunk: int | None = None, offset: int | None = None
    ) -> HunkNote:
        note = super().__new__(cls, text)
        note.path, note.hunk, note.offset = path, hunk, offset
        return note


class Present(HunkNote):
    """The tree already had this part of the diff."""


class Moved(HunkNote):
    """A hunk was found at another line."""


_KINDS = {"present": Present, "moved": Moved}


def stored(note: str) -> object:
    """A note as the install's state holds it."""
    for kind, cls in _KINDS.items():
        if isinstance(note, cls):
            return {"kind": kind, "text": str(note), **vars(note)}
    return note


def restored(note: Any) -> str:
    if isinstance(note, str):
        return note
    hunk, offset = (None if note[key] is None else int(note[key]) for key in ("hunk", "offset"))
    return _KINDS[note["kind"]](note["text"], str(note["path"]), hunk, offset)
