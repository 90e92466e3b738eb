"""Applies hunks to one file's content: exact context, one possible place, or an error."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from vllm_graft.errors import GraftError, Problem, refusal
from vllm_graft.kit.hunk import Hunk
from vllm_graft.kit.text import encode

REFRESH = "refresh the diff against this release, then run `graft apply --dry-run`"
_MORE_CONTEXT = "make the diff again with more context (`git diff -U10`), then run `graft apply`"
_LINE = re.compile(r"[^\n]*\n|[^\n]+")


@dataclass(frozen=True)
class Placement:
    """The lines `start:end` are a hunk's old side or, if it is `present` already, its new side."""

    start: int
    end: int
    present: bool
    offset: int | None

    def overlaps(self, other: Placement) -> bool:
        return self.start < other.end and other.start < self.end


class _Lines:
    def __init__(self, data: bytes) -> None:
        self.lines: list[str] = _LINE.findall(data.decode("utf-8", "surrogateescape"))
        self.positions: dict[str, list[int]] = defaultdict(list)
        for position, line in enumerate(self.lines):
            self.positions[line].append(position)

    def find(self, block: list[str]) -> list[int]:
        """Every index at which `block` starts. An empty block matches only an empty file."""
        if not block:
            return [] if self.lines else [0]
        rarest = min(range(len(block)), key=lambda index: len(self.positions[block[index]]))
        starts = (position - rarest for position in self.positions[block[rarest]])
        return [s for s in starts if s >= 0 and self.lines[s : s + len(block)] == block]


def apply_hunks(data: bytes, hunks: Sequence[Hunk]) -> tuple[bytes, list[Placement]]:
    """The patched content, and where each hunk went."""
    target = _Lines(data)
    hunks = [_with_line_ends_of(data, hunk) for hunk in hunks]
    candidates = [_candidates(target, hunk) for hunk in hunks]
    misfits = [
        _misfit(target, hunk, number)
        for number, (hunk, places) in enumerate(zip(hunks, candidates, strict=True), start=1)
        if not places
    ]
    if misfits:
        raise GraftError(*misfits)
    placements = _settle(hunks, candidates)

    result: list[str] = []
    position = 0
    for index in sorted(range(len(hunks)), key=lambda index: placements[index].start):
        place = placements[index]
        if place.start < position:
            raise refusal("it overlaps another hunk", REFRESH, hunk=index + 1)
        result += target.lines[position : place.start] + hunks[index].new
        position = place.end
    result += target.lines[position:]
    if not all(line.endswith("\n") for line in result[:-1]):
        raise refusal("the diff ends the file at a line that is not its last", REFRESH)
    return encode("".join(result)), placements


def _with_line_ends_of(data: bytes, hunk: Hunk) -> Hunk:
    """Give a hunk the file's line ends, if they alone would keep it from matching."""
    crlf_lines, all_lines = data.count(b"\r\n"), data.count(b"\n")
    hunk_has_crlf = any(line.endswith("\r\n") for line in hunk.old)
    if crlf_lines == 0 and hunk_has_crlf:
        return hunk.with_line_end("\n")
    if 0 < crlf_lines == all_lines and not hunk_has_crlf:
        return hunk.with_line_end("\r\n")
    return hunk


def _candidates(target: _Lines, hunk: Hunk) -> list[Placement]:
    """Everywhere the hunk could apply, and everywhere it seems to have been applied."""
    before, after = hunk.leading_context, hunk.trailing_context
    # Context on one side only is how a diff says "at the start" or "at the end" of the file.
    at_start = hunk.counted and after > 0 and before == 0 and hunk.old_start == 0
    at_end = hunk.counted and before > 0 and after == 0

    def places(block: list[str], stated: int | None, present: bool) -> list[Placement]:
        return [
            Placement(s, s + len(block), present, None if stated is None else s - stated)
            for s in target.find(block)
            if not (at_start and s > 0) and not (at_end and s + len(block) < len(target.lines))
        ]

    old = places(hunk.old, hunk.old_start, present=False)
    new = places(hunk.new, hunk.new_start, present=True)
    # An addition that is open on one side still matches after it has been applied.
    open_ended = not (before or at_start) or not (after or at_end)
    if open_ended and len(hunk.new) > len(hunk.old):
        old = [place for place in old if not any(map(place.overlaps, new))]
    return old + [place for place in new if not any(map(place.overlaps, old))]


def _settle(hunks: Sequence[Hunk], candidates: list[list[Placement]]) -> list[Placement]:
    """Choose each hunk's place. Those with only one settle their neighbours."""
    settled = {index: places[0] for index, places in enumerate(candidates) if len(places) == 1}
    for index, places in enumerate(candidates):
        if index in settled:
            continue
        previous = settled.get(index - 1)
        following = next((settled[i] for i in range(index + 1, len(hunks)) if i in settled), None)
        fitting = [
            place
            for place in places
            if (previous is None or place.start >= previous.end)
            and (following is None or place.end <= following.start)
        ]
        if len(fitting) > 1 and hunks[index].counted:
            offsets = {near.offset for near in (previous, following) if near} or {0}
            fitting = [place for place in fitting if place.offset in offsets]
            fitting = [place for place in fitting if not place.present] or fitting
        if len(fitting) != 1:
            lines = ", ".join(str(start + 1) for start in sorted(p.start for p in places)[:8])
            fault = f"it fits {len(places)} places (lines {lines}), and nothing says which is meant"
            raise refusal(fault, _MORE_CONTEXT, hunk=index + 1)
        settled[index] = fitting[0]
    return [settled[index] for index in range(len(hunks))]


def _misfit(target: _Lines, hunk: Hunk, number: int) -> Problem:
    """Describe a hunk that fits nowhere by the first difference at its closest place."""
    if not hunk.old:
        return Problem("it has no context to say where it goes", _MORE_CONTEXT, hunk=number)
    votes: dict[int, float] = defaultdict(float)
    for index, line in enumerate(hunk.old):
        positions = target.positions[line]
        for position in positions if line.strip() else ():
            votes[position - index] += 1 / len(positions)
    if not votes:
        fault = f"none of its lines are in the file\n  expected  {hunk.old[0]!r}"
        return Problem(fault, REFRESH, hunk=number)
    start = max(votes, key=votes.__getitem__)
    for position, expected in enumerate(hunk.old, start):
        inside = 0 <= position < len(target.lines)
        if not inside or target.lines[position] != expected:
            found = repr(target.lines[position]) if inside else "the edge of the file"
            fault = f"the context differs at line {max(position, 0) + 1}"
            detail = f"\n  expected  {expected!r}\n  found     {found}"
            return Problem(fault + detail, REFRESH, hunk=number)
    edge = "end" if hunk.leading_context else "start"
    fault = f"it was made for the {edge} of the file, but its context is at line {start + 1}"
    return Problem(fault, REFRESH, hunk=number)
