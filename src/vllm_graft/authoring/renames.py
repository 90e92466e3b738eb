"""Finds where a new release keeps the code of a file that it renamed or split."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import PurePosixPath

from vllm_graft.install.tree import File, FolderIndex, Tree

Lines = frozenset[bytes]

_SIMILAR = 0.5
_NEARLY_ALL = 0.8
_STUB = 0.1
_TIE = 0.05
_COMPILED = (".so", ".cubin", ".a")
_TELLING_LINE = re.compile(rb"^[ \t]*(?!# SPDX|import |from )(\S.{4,}\S)", re.MULTILINE)


class Successors:
    """`old` is the earlier release. Without it, only a file of the same name can be found."""

    def __init__(self, old: Tree | None, new: Tree, package: str = "vllm") -> None:
        self._old, self._new, self._package = old, new, package
        self._lines: dict[str, Lines] = {}

    def of(self, path: str, was: File | None, anchors: Lines = frozenset()) -> list[str]:
        """The likeliest new path, or several if nothing tells them apart.

        `anchors` are the lines around a diff's edits. They pick among the parts of a split file.
        """
        wanted = PurePosixPath(path)
        old_lines = telling_lines(was.data) if was else frozenset()
        anchors = anchors & old_lines if was else anchors
        scores: dict[str, float] = {}
        for candidate in self._candidates(wanted, old_lines, anchors):
            lines = self._lines_of(candidate)
            if lines.isdisjoint(old_lines or anchors):
                continue
            common, anchored = len(lines & old_lines), _share(anchors, lines)
            similarity = 2 * common / (len(lines) + len(old_lines) or 1)
            is_part = was is None or common >= _SIMILAR * len(lines)
            if similarity >= _SIMILAR or (is_part and anchored >= _NEARLY_ALL):
                scores[candidate] = similarity + anchored
        best = [p for p, score in scores.items() if score >= max(scores.values()) - _TIE]
        return [p for p in best if PurePosixPath(p).name == wanted.name] or best

    def _candidates(self, wanted: PurePosixPath, lines: Lines, anchors: Lines) -> Iterable[str]:
        if self._old is not None:
            # A file that is similar has a third of the lines, and a part most of the anchors.
            clues = (*self._rarest(lines, 1 / 3), *self._rarest(anchors, _NEARLY_ALL))
            holders = sorted({path for line in clues for path in self._added.get(line, ())})
            return (path for path in holders if path.endswith(wanted.suffix or wanted.name))
        package = f"{wanted.with_suffix('')}/"
        return (
            p
            for p in self._new.paths(self._package)
            if p.endswith(f"/{wanted.name}") or p.startswith(package)
        )

    def _rarest(self, lines: Lines, share: float) -> list[bytes]:
        """So many of the lines that a file which has this share of them all has one."""
        by_rarity = sorted(lines, key=lambda line: len(self._added.get(line, ())))
        return by_rarity[: len(lines) - int(share * len(lines)) + 1]

    @cached_property
    def _added(self) -> dict[bytes, list[str]]:
        """The new files that hold each line. One that both releases have is never a successor."""
        holders: dict[bytes, list[str]] = {}
        old = set(self._old.paths(self._package) if self._old else ())
        for path in set(self._new.paths(self._package)) - old:
            for line in () if path.endswith(_COMPILED) else self._lines_of(path):
                holders.setdefault(line, []).append(path)
        return holders

    def _lines_of(self, path: str) -> Lines:
        if path not in self._lines:
            file = self._new.read(path)
            self._lines[path] = telling_lines(file.data if file else b"")
        return self._lines[path]


class Renamed:
    """A tree that shows renamed files at their old paths."""

    def __init__(self, tree: Tree, renames: Mapping[str, str]) -> None:
        self._tree, self._renames = tree, dict(renames)
        self._index = FolderIndex()

    def read(self, path: str) -> File | None:
        return self._tree.read(self._renames.get(path, path))

    def paths(self, folder: str = "vllm") -> Iterable[str]:
        yield from self._tree.paths(folder)
        yield from self._index.below(self._renames, folder)


def has_left(was: File | None, now: File | None) -> bool:
    """Whether a file is gone, or is only a stub that imports from its new place."""
    if now is None or was is None:
        return now is None
    lines = telling_lines(was.data)
    return bool(lines) and _share(lines, telling_lines(now.data)) < _STUB


def has_lost(anchors: Lines, now: File | None) -> bool:
    """Whether most of the lines around a diff's edits are no longer in a file."""
    return bool(anchors) and _share(anchors, telling_lines(now.data if now else b"")) < _SIMILAR


def telling_lines(data: bytes) -> Lines:
    """The lines that could tell one file from another."""
    return frozenset(_TELLING_LINE.findall(data))


def _share(lines: Lines, among: Lines) -> float:
    return len(lines & among) / len(lines) if lines else 0
