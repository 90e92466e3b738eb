"""Applies hunks to one file's content: exact context, one possible place, or an error."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from vllm_graft.errors import GraftError, Problem, refusal
from vllm_graft.install.lines import MORE_CONTEXT, Lines
from vllm_graft.kit.hunk import CUT_OFF, REGENERATE, USUAL_CONTEXT, Hunk
from vllm_graft.kit.text import encode

REFRESH = (
    "if the diff was made for another release, re-cut it with `graft add FILE --from RELEASE`; "
    "else refresh it, then run `graft apply --dry-run`"
)

_LONGEST_QUOTE = 200


class Placement(NamedTuple):
    """The lines `start:end` are a hunk's old side or, if it is `present` already, its new side.

    `offset` is the distance from where the hunk's header puts that side.
    """

    start: int
    end: int
    present: bool
    offset: int | None


def apply_hunks(data: bytes, hunks: Sequence[Hunk]) -> tuple[bytes, list[Placement]]:
    """The patched content, and where each hunk went."""
    hunks = _with_line_ends_of(data, hunks)
    target = Lines(data, (line[1:] for hunk in hunks for line in hunk.lines))
    # While the last hunk is where the diff left it, no addition above it has been made.
    unshifted = bool(hunks) and hunks[-1].old_start in target.find(hunks[-1].old)
    candidates = [_candidates(target, hunk, unshifted and hunk is not hunks[-1]) for hunk in hunks]
    misfits = [
        _misfit(target, hunk, number)
        for number, (hunk, places) in enumerate(zip(hunks, candidates, strict=True), start=1)
        if not places
    ]
    if misfits:
        raise GraftError(*misfits)
    placements = _settle(hunks, candidates)

    pieces: list[list[str]] = []
    position = 0
    for index in sorted(range(len(hunks)), key=lambda index: placements[index].start):
        place = placements[index]
        if place.start < position:
            raise refusal("it overlaps another hunk", REFRESH, hunk=index + 1)
        pieces += [target.lines[position : place.start], hunks[index].new]
        position = place.end
    texts = ["".join(piece) for piece in (*pieces, target.lines[position:]) if piece]
    if not all(text.endswith("\n") for text in texts[:-1]):
        raise refusal("the diff ends the file at a line that is not its last", REFRESH)
    return encode("".join(texts)), placements


def _with_line_ends_of(data: bytes, hunks: Sequence[Hunk]) -> list[Hunk]:
    """Give hunks the file's line ends, if those alone would keep them from matching."""
    crlf_lines, all_lines = data.count(b"\r\n"), data.count(b"\n")
    if 0 < crlf_lines < all_lines or all_lines == 0:
        return list(hunks)
    end = "\r\n" if crlf_lines else "\n"
    return [hunk.with_line_end(end) if hunk.old_end not in (end, None) else hunk for hunk in hunks]


def _candidates(target: Lines, hunk: Hunk, unshifted: bool) -> list[Placement]:
    """Everywhere the hunk could apply, and everywhere it seems to have been applied."""
    before, after = hunk.leading_context, hunk.trailing_context
    # Context on one side only is how a diff says "at the start" or "at the end" of the file.
    at_start = hunk.counted and after > 0 and before == 0 and hunk.old_start == 0
    at_end = hunk.counted and before > 0 and after == 0

    def matches(block: list[str], stated: int | None, present: bool) -> list[Placement]:
        found = [
            Placement(
                start, start + len(block), present, None if stated is None else start - stated
            )
            for start in target.find(block)
        ]
        if hunk.may_be_cut:
            return [place for place in found if place.end == len(target.lines) and not present]
        # Without context, new lines that occur elsewhere are no sign of the change.
        is_bare = present and not (before or after or len(block) == len(target.lines))
        return [place for place in found if not is_bare or place.offset == 0]

    def at_its_edge(place: Placement) -> bool:
        return not (at_start and place.start) and not (at_end and place.end < len(target.lines))

    old, new = matches(hunk.old, hunk.old_start, False), matches(hunk.new, hunk.new_start, True)
    if any(map(at_its_edge, old + new)):
        old, new = list(filter(at_its_edge, old)), list(filter(at_its_edge, new))
    else:
        # The file has grown past that edge. A side still counts if its own lines end the hunk.
        marks = hunk.marks_at(0 if at_start else -1)
        old, new = old if "-" in marks else [], new if "+" in marks else []

    # An addition still matches after it has been applied if it is open on one side, or if its
    # lines repeat its context, as those of a function much like the one above it do.
    growth = len(hunk.new) - len(hunk.old)
    open_ended = not (before or at_start) or not (after or at_end)
    old = [
        place
        for place in old
        if (unshifted and place.offset == 0)
        or not (rival := _overlapping(new, place))
        or not _outranks(rival, place, growth, open_ended)
    ]
    return old + [place for place in new if not _overlapping(old, place)]


def _overlapping(places: list[Placement], other: Placement) -> Placement | None:
    """One of `places`, which are in order and equally long. One that holds `other`, if any does."""
    after = bisect_right(places, other.start, key=lambda place: place.start)
    nearest = places[max(after - 1, 0) : after + 1]
    return next((p for p in nearest if p.start < other.end and other.start < p.end), None)


def _outranks(present: Placement, absent: Placement, growth: int, open_ended: bool) -> bool:
    """Whether lines that match both sides of a hunk are better read as changed already."""
    if growth <= 0 or not (present.start <= absent.start and absent.end <= present.end):
        return False
    if (present.offset == 0) != (absent.offset == 0) and growth <= USUAL_CONTEXT:
        return present.offset == 0
    return open_ended or growth > USUAL_CONTEXT


def _settle(hunks: Sequence[Hunk], candidates: list[list[Placement]]) -> list[Placement]:
    """Choose each hunk's place. Those with only one settle their neighbours."""
    settled = {index: places[0] for index, places in enumerate(candidates) if len(places) == 1}
    anchors = list(settled)
    for index, places in enumerate(candidates):
        if index in settled:
            continue
        hunk, previous = hunks[index], settled.get(index - 1)
        later = anchors[bisect_right(anchors, index)] if anchors and anchors[-1] > index else None
        fitting = [
            place
            for place in places
            if (previous is None or place.start >= previous.end)
            and (later is None or place.end <= settled[later].start)
        ]
        if len(fitting) > 1 and hunk.counted:
            if previous is None and later is None:
                fitting = [p for p in fitting if p.offset == 0] or _in_formation(hunks, candidates)
            else:
                fitting = [
                    place
                    for place in fitting
                    if (previous and _keep_distance(hunks[index - 1], previous, hunk, place))
                    or (later and _keep_distance(hunk, place, hunks[later], settled[later]))
                ]
            fitting = [place for place in fitting if not place.present] or fitting
        if len(fitting) != 1:
            lines = ", ".join(str(start + 1) for start in sorted(p.start for p in places)[:8])
            fault = f"it fits {len(places)} places (lines {lines}), and nothing says which is meant"
            raise refusal(fault, MORE_CONTEXT, hunk=index + 1)
        settled[index] = fitting[0]
    return [settled[index] for index in range(len(hunks))]


def _keep_distance(upper: Hunk, above: Placement, lower: Hunk, below: Placement) -> bool:
    """Whether two hunks' places are as far apart as the diff has them."""
    if above.present and below.present and above.offset == below.offset:
        return above.offset is not None
    return below.start - above.end == _gap(upper, lower)


def _gap(upper: Hunk, lower: Hunk) -> int | None:
    if upper.old_start is None or lower.old_start is None:
        return None
    return lower.old_start - upper.old_start - len(upper.old)


def _in_formation(hunks: Sequence[Hunk], candidates: list[list[Placement]]) -> list[Placement]:
    """The places of the first hunk from which all the others lie as the diff has them."""
    fitting = candidates[-1]
    for index in reversed(range(len(hunks) - 1)):
        gap, starts = _gap(hunks[index], hunks[index + 1]), {place.start for place in fitting}
        fitting = [p for p in candidates[index] if gap is not None and p.end + gap in starts]
    return fitting if len(fitting) == 1 else []


def _misfit(target: Lines, hunk: Hunk, number: int) -> Problem:
    """Describe a hunk that fits nowhere by the first difference at its closest place."""
    if hunk.may_be_cut:
        return Problem(f"it {CUT_OFF}", REGENERATE, hunk=number)
    if not hunk.old:
        return Problem("it has no context to say where it goes", MORE_CONTEXT, hunk=number)
    if all(line.rstrip("\r\n").endswith((" ", "\t")) for line in hunk.old if line.strip()):
        trimmed = [line.rstrip() + "\n" for line in hunk.old]
        if any(map(str.strip, trimmed)) and target.distinct.issuperset(trimmed):
            fault = "its lines end in spaces that the file lacks, as when copied from a terminal"
            return Problem(fault, "save the diff itself, or remove those spaces", hunk=number)
    start = target.closest(hunk.old)
    if start is None:
        fault = f"none of its lines are in the file\n  expected  {_quoted(hunk.old[0])}"
        return Problem(fault, REFRESH, hunk=number)
    for position, expected in enumerate(hunk.old, start):
        inside = 0 <= position < len(target.lines)
        if not inside or target.lines[position] != expected:
            found = _quoted(target.lines[position]) if inside else "the edge of the file"
            fault = f"the context differs at line {max(position, 0) + 1}"
            detail = f"\n  expected  {_quoted(expected)}\n  found     {found}"
            return Problem(fault + detail, REFRESH, hunk=number)
    edge = "end" if hunk.leading_context else "start"
    fault = f"it was made for the {edge} of the file, but its context is at line {start + 1}"
    return Problem(fault, REFRESH, hunk=number)


def _quoted(line: str) -> str:
    return repr(line[:_LONGEST_QUOTE]) + "..." * (len(line) > _LONGEST_QUOTE)
