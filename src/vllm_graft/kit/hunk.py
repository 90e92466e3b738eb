"""One hunk of a unified diff, and how to tell where it ends."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile

from vllm_graft.errors import GraftError, refusal

REGENERATE = "make the diff again with `git diff` or `diff -u`, then run `graft apply`"
CUT_OFF = "is shorter than its header says: cut off?"
USUAL_CONTEXT = 3

_RANGES = re.compile(r"@@ -(\d{1,9})(?:,(\d{1,9}))? \+(\d{1,9})(?:,(\d{1,9}))? @@")
_MAIL_SIGNATURE = ("-- ", "--")
_SECTION_STARTS = ("@@", "diff ", "--- ", "Index: ", "From ", "Only in ")
_TRAILERS = ("```", "base-commit: ")
_SWAPPED_MARKS = {" ": " ", "+": "-", "-": "+"}


@dataclass(frozen=True)
class Hunk:
    """`lines` keep their mark (space, - or +) and their line end, if the file has one there.

    The starts are zero-based, and None under a bare `@@`. `counted` says that the header's line
    counts were there and right. A hunk that `may_be_cut` is whole only if it ends the file.
    """

    lines: tuple[str, ...]
    old_start: int | None
    new_start: int | None
    counted: bool
    may_be_cut: bool = False

    @cached_property
    def old(self) -> list[str]:
        return [line[1:] for line in self.lines if line[0] != "+"]

    @cached_property
    def new(self) -> list[str]:
        return [line[1:] for line in self.lines if line[0] != "-"]

    @property
    def leading_context(self) -> int:
        return _context_run(self.lines)

    @property
    def trailing_context(self) -> int:
        return _context_run(reversed(self.lines))

    @property
    def old_end(self) -> str | None:
        """The line end of the file that the hunk was made from, if it shows one."""
        if any(line.endswith("\r\n") for line in self.old):
            return "\r\n"
        return "\n" if self.old and self.old[0].endswith("\n") else None

    def marks_at(self, edge: int) -> set[str]:
        """The marks of the changed lines that open (0) or close (-1) the hunk."""
        lines = self.lines[::-1] if edge else self.lines
        return {line[0] for line in takewhile(lambda line: line[0] != " ", lines)}

    def with_line_end(self, end: str) -> Hunk:
        return replace(self, lines=tuple(re.sub(r"\r?\n", end, line) for line in self.lines))

    def inverse(self) -> Hunk:
        lines = tuple(_SWAPPED_MARKS[line[0]] + line[1:] for line in self.lines)
        return replace(self, lines=lines, old_start=self.new_start, new_start=self.old_start)


def starts_file(lines: Sequence[str], index: int) -> bool:
    """Whether `---`, `+++` and a hunk header begin at `index`."""
    found = lines[index : index + 3]
    return len(found) == 3 and all(map(str.startswith, found, ("--- ", "+++ ", "@@")))


def read_hunk(lines: Sequence[str], index: int, number: int) -> tuple[Hunk, int]:
    """Read hunk `number`, whose header is at `index`. Also return the index after it."""

    def malformed(fault: str) -> GraftError:
        return refusal(fault, REGENERATE, hunk=number)

    start = end = index + 1
    while end < len(lines) and lines[end][:1] in " +-\\":
        if lines[end].startswith("--- ") and starts_file(lines, end):
            break
        end += 1
    body = list(lines[start:end])
    is_followed = end < len(lines) and lines[end].startswith(_SECTION_STARTS)

    ranges = _RANGES.match(lines[index])
    old_start = new_start = counts = None
    if ranges:
        counts = (int(ranges[2] or 1), int(ranges[4] or 1))
        # An empty range names the line before it, and any other its own first line.
        old_start = max(int(ranges[1]) - bool(counts[0]), 0)
        new_start = max(int(ranges[3]) - bool(counts[1]), 0)

    length = _counted_length(body, counts) if counts else None
    counted = length is not None and _is_trailer(body[length:])
    if counted:
        body = body[:length]
    elif length and not body[length] and _is_closed(body[:length]):
        stray = next((i for i in range(length, len(body)) if body[i].startswith(("+", "-"))), None)
        if stray is not None and body[stray] not in _MAIL_SIGNATURE:
            raise malformed(
                f"line {start + stray + 1} follows the hunk but its header leaves it out"
            )
        body, counted = body[:length], True
    elif body and body[-1] in _MAIL_SIGNATURE:
        body.pop()
        is_followed = True
    elif end < len(lines) and not (is_followed or _is_prose(lines, end)):
        raise malformed(f"line {end + 1} starts with neither a space, + nor -: was it wrapped?")
    while not counted and body and not body[-1]:
        body.pop()

    hunk = Hunk(_marked_lines(body), old_start, new_start, counted)
    if all(line[0] == " " for line in hunk.lines):
        raise malformed(f"the hunk at line {start} changes nothing")
    if not all(line.endswith("\n") for side in (hunk.old, hunk.new) for line in side[:-1]):
        raise malformed(f"the hunk at line {start} goes on after the end of its file")
    if counts and not (counted or is_followed) and _is_cut_short(hunk, counts):
        if len(hunk.old) == counts[0] or not hunk.old:
            raise malformed(f"the hunk at line {start} {CUT_OFF}")
        hunk = replace(hunk, may_be_cut=True)
    return hunk, end


def _counted_length(body: Sequence[str], counts: tuple[int, int]) -> int | None:
    """How many lines of `body` make up exactly the header's counts, if any do."""
    old, new = counts
    for index, line in enumerate(body):
        if line.startswith("\\"):
            continue
        if old == new == 0:
            return index
        old -= not line.startswith("+")
        new -= not line.startswith("-")
    return len(body) if old == new == 0 else None


def _is_trailer(rest: Sequence[str]) -> bool:
    """Whether what follows the counted lines is only blank lines or a mail's signature."""
    text = [line for line in rest if line.strip()]
    return not text or (text[0] in _MAIL_SIGNATURE and all(t[0] == " " for t in text[1:]))


def _is_prose(lines: Sequence[str], index: int) -> bool:
    """Whether a line without a mark is text after the diff, and not the rest of a wrapped line."""
    if lines[index].startswith(_TRAILERS):
        return True
    following = (lines[later] for later in range(index + 1, len(lines)))
    text = takewhile(lambda line: not line.startswith(_SECTION_STARTS), following)
    return not lines[index - 1] and not any(line.startswith(("+", "-")) for line in text)


def _is_closed(body: Sequence[str]) -> bool:
    """Whether a hunk closes with context, as it opened."""
    return _context_run(reversed(body)) >= max(min(_context_run(body), USUAL_CONTEXT), 1)


def _is_cut_short(hunk: Hunk, counts: tuple[int, int]) -> bool:
    """Tell lost lines from a miscount."""
    old_missing, new_missing = counts[0] - len(hunk.old), counts[1] - len(hunk.new)
    if min(old_missing, new_missing) < 0:
        return False
    if old_missing == new_missing and old_missing + hunk.trailing_context <= USUAL_CONTEXT:
        # Only closing context is missing, as when an editor trims blank lines off the end.
        return False
    return not _is_closed(hunk.lines)


def _context_run(lines: Iterable[str]) -> int:
    return len(list(takewhile(lambda line: line[:1] in " ", lines)))


def _marked_lines(body: Sequence[str]) -> tuple[str, ...]:
    marked: list[str] = []
    for line in body:
        if not line.startswith("\\"):
            marked.append(f"{line or ' '}\n")
        elif marked:
            marked[-1] = marked[-1].removesuffix("\n")
    # An empty line without an end is no line.
    return tuple(line for line in marked if line[1:])
