"""A file's lines, and where blocks of them occur."""

from __future__ import annotations

import functools
import io
from collections import defaultdict
from collections.abc import Iterable

from vllm_graft.errors import refusal
from vllm_graft.kit.limits import MAX_COMPARISONS

MORE_CONTEXT = "make the diff again with more context (`git diff -U10`), then run `graft apply`"

# What it costs to keep a match, in comparisons of two lines.
_MATCH_COST = 20


def split_lines(data: bytes) -> list[str]:
    """Lines with their ends. Only LF ends one."""
    return io.StringIO(data.decode("utf-8", "surrogateescape"), newline="\n").readlines()


class Lines:
    """Only blocks made of the `wanted` lines can be looked for."""

    def __init__(self, data: bytes, wanted: Iterable[str]) -> None:
        self.lines = split_lines(data)
        self._positions: dict[str, list[int]] = {line: [] for line in wanted}
        for position, line in enumerate(self.lines):
            if line in self._positions:
                self._positions[line].append(position)
        self._comparisons = 0

    @functools.cached_property
    def distinct(self) -> frozenset[str]:
        return frozenset(self.lines)

    def find(self, block: list[str]) -> list[int]:
        """Every index at which `block` starts. An empty block matches only an empty file."""
        if not block:
            return [] if self.lines else [0]
        rarest = min(range(len(block)), key=lambda index: len(self._positions[block[index]]))
        starts = [position - rarest for position in self._positions[block[rarest]]]
        self._spend(len(starts) * (len(block) + _MATCH_COST))
        return [s for s in starts if s >= 0 and self.lines[s : s + len(block)] == block]

    def closest(self, block: list[str]) -> int | None:
        """Where most of `block` lines up, counting rare lines for more. It may overhang."""
        votes: dict[int, float] = defaultdict(float)
        for index, line in enumerate(block):
            positions = self._positions[line] if line.strip() else []
            self._spend(len(positions))
            for position in positions:
                votes[position - index] += 1 / len(positions)
        return max(votes, key=votes.__getitem__, default=None)

    def _spend(self, comparisons: int) -> None:
        self._comparisons += comparisons
        if self._comparisons > MAX_COMPARISONS:
            raise refusal("its hunks' lines recur too often in the file to be placed", MORE_CONTEXT)
