"""Read-only views of a vLLM tree. Paths are POSIX and relative to the folder that holds `vllm/`."""

from __future__ import annotations

import hashlib
import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

from vllm_graft.errors import refusal


@dataclass(frozen=True)
class File:
    """A file's content. Only one read from disk has a time, or the target of its symlink."""

    data: bytes
    mode: int = 0o644
    mtime_ns: int | None = None
    link: str | None = None

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.data).hexdigest()

    def same_as(self, other: File | None) -> bool:
        return other is not None and (self.data, self.mode) == (other.data, other.mode)


def sha256_of(file: File | None) -> str | None:
    return file.sha256 if file else None


class Tree(Protocol):
    """All that planning needs from a release, be it installed or still in its wheel."""

    def read(self, path: str) -> File | None: ...

    def paths(self, folder: str = "vllm") -> Iterable[str]:
        """Every file below `folder`."""
        ...

    def __hash__(self) -> int: ...


def is_folder(tree: Tree, path: str) -> bool:
    return any(tree.paths(path))


class Disk:
    """The tree as it is now. Each file is read once, so a plan sees one version of it."""

    def __init__(self, site: Path) -> None:
        self.site = site
        self._files: dict[str, File | None] = {}
        self._listings: dict[str, list[str]] = {}
        self._real_folders = {""}

    def read(self, path: str) -> File | None:
        if path not in self._files:
            self._files[path] = self._load(path)
        return self._files[path]

    def paths(self, folder: str = "vllm") -> Iterable[str]:
        if folder not in self._listings:
            top = f"{self.site}/{folder}"
            self._listings[folder] = [
                f"{folder}{parent.removeprefix(top)}/{name}"
                for parent, _, names in os.walk(top)
                for name in names
            ]
        return self._listings[folder]

    def _load(self, path: str) -> File | None:
        folder = path
        while (folder := folder.rpartition("/")[0]) not in self._real_folders:
            if os.path.islink(f"{self.site}/{folder}"):
                raise refusal(
                    f"{folder} is a symlink, so a write here would leave the package",
                    "replace the link with a copy of its folder, then run `graft apply`",
                    file=path,
                )
        self._real_folders.add(path.rpartition("/")[0])
        full = f"{self.site}/{path}"
        try:
            status = os.stat(full)
        except (FileNotFoundError, NotADirectoryError):
            return None
        if not stat.S_ISREG(status.st_mode):
            return None
        link = os.readlink(full) if os.path.islink(full) else None
        with open(full, "rb") as stream:
            return File(stream.read(), stat.S_IMODE(status.st_mode), status.st_mtime_ns, link)


class FolderIndex:
    """Finds the keys below a folder in a mapping that grows, without going through them all."""

    def __init__(self) -> None:
        self._below: dict[str, list[str]] = {}
        self._keys: list[str] = []
        self._source: object = None

    def below(self, files: dict[str, Any], folder: str) -> list[str]:
        known = len(self._keys)
        newest = list(islice(reversed(files), max(len(files) - known, -1) + 1))
        if files is not self._source or (known and newest[-1:] != self._keys[-1:]):
            self._below, self._keys, self._source, added = {}, [], files, list(files)
        else:
            added = newest[: len(files) - known][::-1]
        self._keys += added
        for path in added:
            parent = path
            while parent := parent.rpartition("/")[0]:
                self._below.setdefault(parent, []).append(path)
        return self._below.get(folder, [])


class Overlay:
    """A tree with some files replaced or, as None, removed."""

    def __init__(self, base: Tree) -> None:
        self.base = base
        self.changed: dict[str, File | None] = {}
        self._index = FolderIndex()

    @property
    def stock(self) -> Tree:
        """The tree under every overlay."""
        return self.base.stock if isinstance(self.base, Overlay) else self.base

    def read(self, path: str) -> File | None:
        return self.changed[path] if path in self.changed else self.base.read(path)

    def paths(self, folder: str = "vllm") -> Iterable[str]:
        yield from (path for path in self.base.paths(folder) if path not in self.changed)
        yield from (p for p in self._index.below(self.changed, folder) if self.changed[p])
