"""Shortens the notes on a change for a reader. JSON keeps one for each hunk."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby

from vllm_graft.install.notes import HunkNote, Present

_LONGEST_RUN = 3


def condensed(notes: Sequence[str]) -> Iterator[str]:
    """One note for a run of a file's hunks that are all there already, or all moved as far."""

    def kind(numbered: tuple[int, str]) -> object:
        index, note = numbered
        if isinstance(note, HunkNote) and note.hunk:
            return type(note), note.path, note.hunk - index, note.offset
        return index

    for _, group in groupby(enumerate(notes), kind):
        run = [note for _, note in group]
        first, last = run[0], run[-1]
        if len(run) > _LONGEST_RUN and isinstance(first, HunkNote) and isinstance(last, HunkNote):
            is_present = isinstance(first, Present)
            fate = "are already there" if is_present else f"moved ({first.offset:+})"
            yield f"{first.path}: hunks {first.hunk} to {last.hunk} {fate}"
        else:
            yield from run
