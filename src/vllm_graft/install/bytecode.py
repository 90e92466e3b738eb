"""Maps between sources and their bytecode, for any interpreter and optimisation level."""

import os
import re
from contextlib import suppress
from pathlib import Path

_CACHED = re.compile(r"(.*)/__pycache__/(.+?)\.[^./]+(?:\.opt-\d)?\.pyc")


def source_of(path: str) -> str | None:
    """The source that `path` was compiled from, or None if it is not bytecode."""
    if not path.endswith(".pyc"):
        return None
    cached = _CACHED.fullmatch(path)
    return f"{cached[1]}/{cached[2]}.py" if cached else path.removesuffix("c")


class Caches:
    """The bytecode on disk. Each `__pycache__` is listed once, when it is first needed."""

    def __init__(self, site: Path) -> None:
        self._site = site
        self._listed: set[str] = set()
        self._by_source: dict[str | None, list[str]] = {}

    def of(self, source: str) -> list[str]:
        if not source.endswith(".py"):
            return []
        folder = f"{source.rpartition('/')[0]}/__pycache__"
        if folder not in self._listed:
            self._listed.add(folder)
            with suppress(FileNotFoundError, NotADirectoryError):
                for name in sorted(os.listdir(f"{self._site}/{folder}")):
                    path = f"{folder}/{name}"
                    self._by_source.setdefault(source_of(path), []).append(path)
        legacy = [f"{source}c"] if os.path.exists(f"{self._site}/{source}c") else []
        return self._by_source.get(source, []) + legacy


def bytecode_on_disk(site: Path, source: str) -> list[str]:
    return Caches(site).of(source)
