"""Shortens the notes on a change for a reader. JSON keeps one for each hunk."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import groupby

_HUNK_NOTE = re.compile(r"(.+): hunk (\d+) (?:is (already there), .+|moved to line \d+ (\(.+\)))")
_LONGEST_RUN = 3


def condensed(notes: Sequence[str]) -> Iterator[str]:
    """One note for a run of a file's hunks that are all there already, or all moved as far."""

    def kind(numbered: tuple[int, str]) -> object:
        index, note = numbered
        found = _HUNK_NOTE.fullmatch(note)
        return (found[1], int(found[2]) - index, found[3], found[4]) if found else index

    for _, group in groupby(enumerate(notes), kind):
        run = [note for _, note in group]
        first = _HUNK_NOTE.fullmatch(run[0])
        if first and len(run) > _LONGEST_RUN:
            fate = "are already there" if first[3] else f"moved {first[4]}"
            yield f"{first[1]}: hunks {first[2]} to {int(first[2]) + len(run) - 1} {fate}"
        else:
            yield from run
