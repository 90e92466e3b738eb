"""A tree that changes step by step, and can still be read as it was before any step."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from vllm_graft.install.tree import File, Overlay, Tree


class Timeline:
    """A step costs as much as its own files, however many came before it."""

    def __init__(self, start: Tree) -> None:
        self.now = Overlay(start)
        self._steps = 0
        self._replaced: dict[str, list[tuple[int, File | None]]] = {}
        self._deleted: set[str] = set()

    def advance(self, files: Mapping[str, File | None]) -> None:
        for path, file in files.items():
            self._replaced.setdefault(path, []).append((self._steps, self.now.read(path)))
            self.now.changed[path] = file
            if file is None:
                self._deleted.add(path)
        self._steps += 1

    def as_it_is(self) -> Tree:
        """A view that later steps leave alone."""
        return _Past(self, self._steps)

    def read_at(self, step: int, path: str) -> File | None:
        versions = self._replaced.get(path, [])
        position = bisect_left(versions, step, key=lambda version: version[0])
        return versions[position][1] if position < len(versions) else self.now.read(path)

    def paths_at(self, step: int, folder: str) -> Iterable[str]:
        deleted = (p for p in self._deleted if p.startswith(f"{folder}/") and not self.now.read(p))
        paths = (*self.now.paths(folder), *deleted)
        return (path for path in paths if path not in self._replaced or self.read_at(step, path))


@dataclass(frozen=True)
class _Past:
    timeline: Timeline
    step: int

    def read(self, path: str) -> File | None:
        return self.timeline.read_at(self.step, path)

    def paths(self, folder: str = "vllm") -> Iterable[str]:
        return self.timeline.paths_at(self.step, folder)
