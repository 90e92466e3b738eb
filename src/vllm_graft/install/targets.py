"""Works out which file of the package a name in a diff means."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from vllm_graft.errors import GraftError, refusal
from vllm_graft.install.tree import Tree
from vllm_graft.kit.diff import FileEdit
from vllm_graft.runtime.layout import KEPT_SUFFIX, RUNTIME_DIR, TRANSACTION_DIR

_SIDE_PREFIX = re.compile(r"[abiwco]|old|new|orig|vllm-.+")
_SITE_FOLDERS = ("site-packages", "dist-packages")
_BACKUP_SUFFIX = re.compile(r"(\.orig|\.bak|\.old|\.new|~)$")
_NOT_SHIPPED = ("tests", "docs", "examples", "benchmarks", "tools", "docker")
_COMPILED = ("csrc", "cmake", "rust", "CMakeLists.txt")
_DROP_IT = "take that file out of the diff, then run `graft apply`"


class Targets:
    """Resolves the names of one diff, whose paths start either at the repository or the package."""

    def __init__(self, tree: Tree, edits: Sequence[FileEdit]) -> None:
        self._tree = tree
        self._from_repository = any("vllm" in _parts(edit.name) for edit in edits)

    def of(self, edit: FileEdit) -> str | None:
        """The path that an edit within one file changes. None if wheels leave that file out."""
        names = [name for name in (edit.new_name, edit.old_name) if name]
        names = [name for name in names if "vllm" in _parts(name)] or names
        paths = [self.named(name) for name in names]
        return next((path for path in paths if path and self._tree.read(path)), paths[0])

    def named(self, name: str) -> str | None:
        parts = _parts(name)
        if not parts or ".." in parts or "\0" in name:
            raise refusal("this path leaves the package", _DROP_IT, file=name)
        top, relative = parts[0], "/".join(["vllm", *parts])
        if top == "vllm" or (_is_absolute(name) and "vllm" in parts and not _in_site(name)):
            return self._below_vllm(parts)
        if _is_absolute(name):
            raise _outside_package(name)
        if not self._from_repository and self._tree.read(relative):
            return relative
        if top in _COMPILED:
            raise refusal(
                "this is compiled into vLLM, and a wheel cannot take the change",
                f"build vLLM from source with this diff, or {_DROP_IT}",
                file="/".join(parts),
            )
        if top in _NOT_SHIPPED or top.startswith(".") or (len(parts) == 1 and top.endswith(".md")):
            return None
        if "vllm" in parts:
            return self._below_vllm(parts)
        if not self._from_repository and (len(parts) == 1 or any(self._tree.paths(f"vllm/{top}"))):
            return relative
        raise _outside_package(name)

    def _below_vllm(self, parts: list[str]) -> str:
        """Cut a path at `vllm`. A checkout of that name holds the package of that name."""
        starts = [index for index, part in enumerate(parts[:-1]) if part == "vllm"] or [0]
        paths = ["/".join(parts[start:]) for start in starts]
        fallback = next(path for path in paths if not path.startswith("vllm/vllm/"))
        return next((path for path in paths if self._tree.read(path)), fallback)


def display_name(name: str) -> str:
    return "/".join(_parts(name))


def require_patchable(path: str) -> None:
    """Refuse the paths that graft itself writes."""
    ours = f"{path}/".startswith((f"{RUNTIME_DIR}/", f"{TRANSACTION_DIR}/"))
    if ours or path.endswith((KEPT_SUFFIX, ".pyc")) or not path.startswith("vllm/"):
        hint = "change the module's own path instead, then run `graft apply`"
        raise refusal("a kit cannot change this path", hint, file=path)


def missing_target(tree: Tree, path: str) -> GraftError:
    """The error for a file that the release lacks, with the places it may have gone."""
    wanted = PurePosixPath(path)
    as_package = f"{wanted.with_suffix('')}/__init__.py"
    likely = [p for p in tree.paths() if p == as_package or p.endswith(f"/{wanted.name}")]
    likely.sort(key=lambda p: (p != as_package, len(set(wanted.parts) ^ set(p.split("/"))), p))
    where = f"it may have moved to {' or '.join(likely[:3])}" if likely else "it may have moved"
    return refusal(
        f"this release has no such file; {where}. That does not mean the change is upstream",
        "point the change at the file that now holds this code, then run `graft apply --dry-run`",
        file=path,
    )


def _outside_package(name: str) -> GraftError:
    hint = f"write its path from vllm/ if it belongs there, or {_DROP_IT}"
    return refusal("this is not part of the vllm package", hint, file=name)


def _in_site(name: str) -> bool:
    return any(folder in name.split("/") for folder in _SITE_FOLDERS)


def _is_absolute(name: str) -> bool:
    return name.startswith("/") or _in_site(name)


def _parts(name: str) -> list[str]:
    parts = [part for part in _BACKUP_SUFFIX.sub("", name).split("/") if part not in ("", ".")]
    sites = [index for index, part in enumerate(parts) if part in _SITE_FOLDERS]
    if sites:
        return parts[sites[-1] + 1 :]
    if len(parts) > 1 and _BACKUP_SUFFIX.sub("", parts[0]) == "vllm":
        return ["vllm", *parts[1:]]
    return parts[1:] if len(parts) > 1 and _SIDE_PREFIX.fullmatch(parts[0]) else parts
