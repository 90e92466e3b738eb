"""Works out which file, of vLLM or a package beside it, a name in a diff means."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property

from vllm_graft.errors import GraftError, refusal
from vllm_graft.install.neighbours import NOT_SHIPPED, doubts, is_neighbour, means_neighbour
from vllm_graft.install.tree import Tree, is_folder
from vllm_graft.kit.diff import FileEdit
from vllm_graft.kit.ignored import is_leftover
from vllm_graft.runtime.layout import KEPT_SUFFIX, NEIGHBOUR_LOADER, RUNTIME_DIR, TRANSACTION_DIR

_SIDE_PREFIX = re.compile(r"[abiwco]|old|new|orig|vllm-.+")
_SITE_FOLDERS = ("site-packages", "dist-packages")
_BACKUP_SUFFIX = re.compile(r"(\.orig|\.bak|\.old|\.new|~)$")
# Where the repositories of Transformers and Triton keep their packages.
_SOURCE_FOLDERS = ("src", "python")
_COMPILED = ("csrc", "cmake", "rust", "CMakeLists.txt")
_STARTS_PYTHON = re.compile(r"(site|user)customize\.py|.*\.pth")
_LONGEST_PART_BYTES = 240
_MOST_PARTS = 40
_DROP_IT = "take that file out of the diff, then run `graft apply`"


class Targets:
    """Resolves the names of one diff, whose paths start either at the repository or the package."""

    def __init__(self, tree: Tree, edits: Sequence[FileEdit]) -> None:
        self._tree = tree
        self._edits = edits
        sound = [edit for edit in edits if all(map(_is_sound, _names(edit)))]
        self._roots = {root for edit in sound for root in self._roots_in(edit)}
        names = [_names(edit)[0] for edit in sound]
        self._names_vllm = any(self._split(name)[0][0] == "vllm" for name in names)
        paths = [self._split(name)[0] for name in names if not self._in_neighbour(name)]
        self._has_neighbours = len(paths) < len(names)
        names_vllm = any("vllm" in parts for parts in paths)
        outside = [parts[0] in NOT_SHIPPED for parts in paths]
        self._from_package = not names_vllm and any(
            self._tree.read(_in_package(parts))
            for parts, is_outside in zip(paths, outside, strict=True)
            if not is_outside or (all(outside) and not self._has_neighbours)
        )
        self._from_repository = names_vllm or (
            (any(outside) or self._has_neighbours) and not self._from_package
        )

    @cached_property
    def paths(self) -> set[str | None]:
        """The paths of all the edits that have one."""
        paths = set()
        for edit in self._edits:
            with suppress(GraftError):
                paths.add(self.of(edit))
        return paths

    def of(self, edit: FileEdit) -> str | None:
        """The path that an edit within one file changes. None if wheels leave that file out."""
        names = _names(edit)
        for name in names:
            _require_sound(name)
        if all(map(is_leftover, names)):
            return None
        paths: list[str | None] = []
        errors: list[GraftError] = []
        for name in [name for name in names if "vllm" in _parts(name)] or names:
            try:
                paths.append(self.named(name))
            except GraftError as error:
                errors.append(error)
        existing = next((path for path in paths if path and self._tree.read(path)), None)
        if errors and not existing:
            raise errors[0]
        return existing or paths[0]

    def named(self, name: str) -> str | None:
        _require_sound(name)
        if neighbours := self._in_neighbour(name):
            return neighbours
        parts, is_absolute = self._split(name)
        top, relative = parts[0], _in_package(parts)
        if top == "vllm" or (is_absolute and "vllm" in parts and not _in_site(name)):
            return self._below_vllm(parts)
        if is_absolute:
            raise _outside_package(name)
        if self._from_package and (self._tree.read(relative) or self._has_folder(top)):
            return relative
        if (top in _COMPILED or top.endswith(".cmake")) and not self._has_neighbours:
            raise refusal(
                "this is compiled into vLLM, and a wheel cannot take the change",
                f"build vLLM from source with this diff, or {_DROP_IT}",
                file="/".join(parts),
            )
        if top in NOT_SHIPPED or top.startswith(".") or (len(parts) == 1 and top.endswith(".md")):
            return None
        if "vllm" in parts:
            return self._below_vllm(parts)
        if not self._from_repository and (len(parts) == 1 or self._has_folder(top)):
            return relative
        raise _outside_package(name)

    def remarks(self, edit: FileEdit, path: str) -> list[str]:
        """Say where a file goes, or refuse it, if its name could mean a place outside `vllm/`."""
        parts = self._split(edit.name)[0]
        if path != _in_package(parts):
            return []
        if parts[1:] or edit.new_name is None or self._tree.read(path):
            return doubts(self._tree, path)
        if self._from_package and not _STARTS_PYTHON.fullmatch(parts[0]):
            return [f"{parts[0]} is read as {path}, since the diff's paths start in vllm/"]
        if edit.old_name and any(hunk.old for hunk in edit.hunks):
            return []
        raise refusal(
            f"a kit cannot add {parts[0]} to the top of site-packages",
            f"write its path as {path} if it belongs there, or {_DROP_IT}",
            file=parts[0],
        )

    def display_name(self, name: str) -> str:
        return "/".join(self._split(name)[0])

    def _roots_in(self, edit: FileEdit) -> Iterator[tuple[str, ...]]:
        """The folders that the diff was made in, such as quilt's `fork.orig` and `fork`."""
        sides = [_parts(name) for name in _names(edit) if not _in_site(name)]
        for parts in sides:
            if parts[0] not in NOT_SHIPPED and "vllm" in parts[1:]:
                path = self._below_vllm(parts)
                if self._tree.read(path):
                    yield tuple(parts[: -len(path.split("/"))])
        if len(sides) == 2 and not (edit.renames or edit.copies):
            (new_top, *new), (old_top, *old) = sides
            if new and new == old and new_top != old_top and "vllm" not in (new_top, old_top):
                tops = (_BACKUP_SUFFIX.sub("", top) for top in (new_top, old_top))
                is_repository = new[0] == new_top or new[0] in _SOURCE_FOLDERS
                if is_repository or not any(is_neighbour(self._tree, top) for top in tops):
                    yield from ((new_top,), (old_top,))

    def _in_neighbour(self, name: str) -> str | None:
        """The path, if the name is that of a file in a package beside vLLM."""
        parts, is_absolute = self._split(name)
        is_nested = parts[0] in _SOURCE_FOLDERS and len(parts) > 2
        top, *below = parts[is_nested:]
        top = _BACKUP_SUFFIX.sub("", top)
        path = "/".join([top, *below])
        if not below or (is_absolute and not _in_site(name)):
            return None
        if is_nested or is_absolute or self._names_vllm:
            return path if is_neighbour(self._tree, top) else None
        return path if means_neighbour(self._tree, path) else None

    def _split(self, name: str) -> tuple[list[str], bool]:
        """A name's parts below the diff's root, and whether they still start at the disk's."""
        parts = _parts(name)
        if self._roots and not (parts[0] == "vllm" and self._tree.read("/".join(parts))):
            for length in reversed(range(1, len(parts))):
                if tuple(parts[:length]) in self._roots:
                    return parts[length:], False
        return parts, name.startswith("/") or _in_site(name)

    def _below_vllm(self, parts: list[str]) -> str:
        """Cut a path at `vllm`. A checkout of that name holds the package of that name."""
        starts = [index for index, part in enumerate(parts[:-1]) if part == "vllm"]
        paths = ["/".join(parts[start:]) for start in starts or [len(parts) - 1]]
        fallback = next((p for p in paths if not p.startswith("vllm/vllm/")), paths[-1])
        return next((path for path in paths if self._tree.read(path)), fallback)

    def _has_folder(self, name: str) -> bool:
        return is_folder(self._tree, f"vllm/{name}")


def require_patchable(path: str) -> None:
    """Refuse the paths that graft or Python itself writes."""
    _require_sound(path)
    top, _, below = path.partition("/")
    ours = f"{path}/".startswith((f"{RUNTIME_DIR}/", f"{TRANSACTION_DIR}/"))
    ours = ours or below == NEIGHBOUR_LOADER or top == "vllm_graft"
    is_bytecode = path.endswith(".pyc") or "/__pycache__/" in f"{path}/"
    if ours or is_bytecode or path.endswith(KEPT_SUFFIX) or not (below and top.isidentifier()):
        hint = "change the module's own path instead, then run `graft apply`"
        raise refusal("a kit cannot change this path", hint, file=path)


def _names(edit: FileEdit) -> list[str]:
    """The new name and the old, without the suffix that tells a backup from its file."""
    names = [name for name in (edit.new_name, edit.old_name) if name is not None]
    if len({name.rpartition("/")[2] for name in names}) == 2 and not (edit.renames or edit.copies):
        return [_BACKUP_SUFFIX.sub("", name) for name in names]
    return names


def _is_sound(name: str) -> bool:
    return _fault_in(name) is None


def _require_sound(name: str) -> None:
    if fault := _fault_in(name):
        raise refusal(fault, _DROP_IT, file=name)


def _fault_in(name: str) -> str | None:
    parts = _parts(name)
    if not parts or ".." in parts:
        return "this path leaves the package"
    fits = (part.isprintable() and len(part.encode()) <= _LONGEST_PART_BYTES for part in parts)
    if not all(fits) or len(parts) > _MOST_PARTS or parts[-1] == ".py":
        return "this cannot be the name of a file in a wheel"
    return None


def _outside_package(name: str) -> GraftError:
    hint = f"write its path from vllm/ if it belongs there, or {_DROP_IT}"
    return refusal(
        "this is not part of the vllm package, or of one installed beside it", hint, file=name
    )


def _in_package(parts: list[str]) -> str:
    return "/".join(["vllm", *parts])


def _in_site(name: str) -> bool:
    return any(folder in name.split("/") for folder in _SITE_FOLDERS)


def _parts(name: str) -> list[str]:
    parts = [part for part in name.split("/") if part not in ("", ".")]
    sites = [index for index, part in enumerate(parts) if part in _SITE_FOLDERS]
    if sites:
        return parts[sites[-1] + 1 :]
    if len(parts) > 1 and _BACKUP_SUFFIX.sub("", parts[0]) == "vllm":
        return ["vllm", *parts[1:]]
    return parts[1:] if len(parts) > 1 and _SIDE_PREFIX.fullmatch(parts[0]) else parts
