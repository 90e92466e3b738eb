"""Finds where a release has moved a file, or the code that was in it."""

from __future__ import annotations

import functools
import posixpath
from collections.abc import Iterable

from vllm_graft.errors import GraftError, refusal
from vllm_graft.install.tree import Overlay, Tree
from vllm_graft.kit.text import encode
from vllm_graft.runtime.layout import KEPT_SUFFIX

REPOINT = "point the change at the file that now holds this code, then run `graft apply --dry-run`"

_SHORTEST_CLUE = 16
_CLUES = 12
# Most modules have these.
_BOILERPLATE = ("# SPDX", "import ", "from ", "logger = ", "@")


def missing_target(tree: Tree, path: str, lines: Iterable[str] = ()) -> GraftError:
    """The error for a file that the release lacks. `lines` are some that it held."""
    likely = holders(tree, path, lines) or namesakes(tree, path)
    where = f"it may have moved to {' or '.join(likely[:3])}" if likely else "it may have moved"
    return refusal(
        f"this release has no such file; {where}. That does not mean the change is upstream",
        REPOINT,
        file=path,
    )


def namesakes(tree: Tree, path: str) -> list[str]:
    """The other files of the same name, and the package of that name, nearest first."""
    as_package = f"{posixpath.splitext(path)[0]}/__init__.py"
    found = [p for p in _named(tree, path.partition("/")[0], posixpath.basename(path)) if p != path]
    found += [as_package] if as_package not in found and tree.read(as_package) else []
    return sorted(found, key=lambda other: (other != as_package, _distance(path, other), other))


def _named(tree: Tree, package: str, name: str) -> list[str]:
    if not isinstance(tree, Overlay):
        return _by_name(tree, package).get(name, [])
    kept = [path for path in _named(tree.base, package, name) if path not in tree.changed]
    changed = (path for path, file in tree.changed.items() if file and path.endswith(f"/{name}"))
    return kept + [path for path in changed if path.startswith(f"{package}/")]


@functools.lru_cache(maxsize=4)
def _by_name(stock: Tree, package: str) -> dict[str, list[str]]:
    paths: dict[str, list[str]] = {}
    for path in stock.paths(package):
        paths.setdefault(posixpath.basename(path), []).append(path)
    return paths


def holders(tree: Tree, path: str, lines: Iterable[str], within: str | None = "vllm") -> list[str]:
    """The other files that hold most of `lines`: its namesakes, or else those below `within`.

    `vllm` stands for the whole package that `path` is in.
    """
    clues = _clues(lines)
    if not clues:
        return []
    found = _best(tree, namesakes(tree, path), clues)
    if found or within is None:
        return found
    within = path.partition("/")[0] if within == "vllm" else within
    suffix = posixpath.splitext(path)[1]
    others = (p for p in tree.paths(within) if p != path and posixpath.splitext(p)[1] == suffix)
    kept = (other for other in others if not other.endswith(KEPT_SUFFIX))
    return _best(tree, sorted(kept, key=lambda other: (_distance(path, other), other)), clues)


def holds(data: bytes, lines: Iterable[str]) -> bool:
    """Whether a file has most of the telling ones among `lines`, or none of them is telling."""
    clues = _clues(lines)
    return not clues or _score(data, clues) > 0


def _clues(lines: Iterable[str]) -> list[bytes]:
    """A sample of the lines that few other files would have."""
    stripped = dict.fromkeys(line.strip() for line in lines)
    telling = [s for s in stripped if len(s) >= _SHORTEST_CLUE and not s.startswith(_BOILERPLATE)]
    return [encode(line) for line in telling[:: len(telling) // _CLUES + 1]]


def _best(tree: Tree, paths: Iterable[str], clues: list[bytes]) -> list[str]:
    scores = {path: _score(file.data, clues) for path in paths if (file := tree.read(path))}
    top = max(scores.values(), default=0)
    return [path for path, score in scores.items() if score == top > 0]


def _score(data: bytes, clues: list[bytes]) -> int:
    """How many of the clues are there, or 0 unless most are."""
    found = len(clues)
    for clue in clues:
        found -= clue not in data
        if 2 * found <= len(clues):
            return 0
    return found


def _distance(path: str, other: str) -> int:
    return len(set(path.split("/")) ^ set(other.split("/")))
