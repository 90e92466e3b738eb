"""Finds where a new release keeps the code of a file that it renamed or split."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import PurePosixPath

from vllm_graft.install.tree import File, Tree

Lines = frozenset[bytes]

_SIMILAR = 0.5
_NEARLY_ALL = 0.8
_STUB = 0.1
_TIE = 0.05
_TELLING_LINE = re.compile(rb"^[ \t]*(?!# SPDX|import |from )(\S.{4,}\S)", re.MULTILINE)


class Successors:
    """`old` is the earlier release. Without it, only a file of the same name can be found."""

    def __init__(self, old: Tree | None, new: Tree) -> None:
        self._old, self._new = old, new
        self._lines: dict[str, Lines] = {}

    def of(self, path: str, was: File | None, anchors: Lines = frozenset()) -> list[str]:
        """The likeliest new path, or several if nothing tells them apart.

        `anchors` are the lines around a diff's edits. They pick among the parts of a split file.
        """
        wanted = PurePosixPath(path)
        old_lines = telling_lines(was.data) if was else frozenset()
        anchors = anchors & old_lines if was else anchors
        scores: dict[str, float] = {}
        for candidate in self._candidates(wanted):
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

    def _candidates(self, wanted: PurePosixPath) -> Iterable[str]:
        if self._old is not None:
            return (path for path in self._added if path.endswith(wanted.suffix or wanted.name))
        package = f"{wanted.with_suffix('')}/"
        return (
            p for p in self._new.paths() if p.endswith(f"/{wanted.name}") or p.startswith(package)
        )

    @cached_property
    def _added(self) -> list[str]:
        """A file that both releases have is a relative, however alike, and never a successor."""
        return sorted(set(self._new.paths()) - set(self._old.paths() if self._old else ()))

    def _lines_of(self, path: str) -> Lines:
        if path not in self._lines:
            file = self._new.read(path)
            self._lines[path] = telling_lines(file.data if file else b"")
        return self._lines[path]


class Renamed:
    """A tree that shows renamed files at their old paths."""

    def __init__(self, tree: Tree, renames: Mapping[str, str]) -> None:
        self._tree, self._renames = tree, renames

    def read(self, path: str) -> File | None:
        return self._tree.read(self._renames.get(path, path))

    def paths(self, folder: str = "vllm") -> Iterable[str]:
        yield from self._tree.paths(folder)
        yield from (path for path in self._renames if path.startswith(f"{folder}/"))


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
