"""The files in and beside a kit's folders that are no part of it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from vllm_graft.errors import GraftError, Problem
from vllm_graft.kit.diff import parse_diff
from vllm_graft.kit.folders import OVERRIDES_DIR, PATCHES_DIR, has_layout
from vllm_graft.kit.ignored import is_litter
from vllm_graft.kit.limits import MAX_BYTES
from vllm_graft.kit.lock import LOCK_FILE
from vllm_graft.kit.model import Kit
from vllm_graft.kit.series import SERIES_FILE, is_diff_name

# Nobody writes a change there.
_TOOLS_OWN = ("__pycache__", ".git", ".gitkeep", ".gitignore", ".DS_Store")


def unused_files(kit: Kit) -> list[str]:
    """Whatever the reader did not take, for whatever reason. A folder stands for all that it holds.

    Beside `patches/` and `vendor_overrides/` a repository has files of its own, so there only those
    count that look like changes.
    """
    used = {change.name for change in (*kit.overrides, *kit.diffs)} | {*kit.disabled, LOCK_FILE}
    folders = ["", f"{PATCHES_DIR}/", *(f"{PATCHES_DIR}/{release}/" for release in kit.releases)]
    used |= {folder + SERIES_FILE for folder in folders}
    entered = {OVERRIDES_DIR, PATCHES_DIR}
    for folder in used:
        while (folder := folder.rpartition("/")[0]) and folder not in entered:
            entered.add(folder)
    is_plain = not has_layout(kit.root)

    def below(prefix: str) -> Iterator[str]:
        for name in _listing(kit.root / prefix):
            path = prefix + name
            if path in used or name in _TOOLS_OWN:
                continue
            is_folder = os.path.isdir(kit.root / path)
            if is_folder and path in entered:
                yield from below(f"{path}/")
            elif is_folder and set(_listing(kit.root / path)) <= set(_TOOLS_OWN):
                continue
            elif prefix or is_plain or _looks_like_a_change(kit.root / path):
                yield path + "/" * is_folder

    return list(below(""))


def require_no_strays(kit: Kit) -> None:
    """Refuse a diff that lies beside `patches/`, unless the kit has it, as after `graft add`."""
    known = {change.name for change in kit.diffs} | set(kit.disabled)
    names = (name for name in _listing(kit.root) if is_diff_name(name) and not is_litter(name))
    strays = [name for name in names if name not in known and (kit.root / name).is_file()]
    if not strays:
        return
    taken = {name.rpartition("/")[2] for name in known}
    edits = {_edits_in(diff.content) for diff in kit.diffs} - {None}
    problems = [
        Problem(
            f"this diff lies beside {PATCHES_DIR}/, where it would never apply",
            f"bring it in with `graft add`, or move it into {PATCHES_DIR}/ or out of the kit",
            change=name,
        )
        for name in strays
        if not _is_copy(kit.root / name, edits, is_namesake=name in taken)
    ]
    if problems:
        raise GraftError(*problems)


def _is_copy(path: Path, edits: set[tuple[object, ...] | None], *, is_namesake: bool) -> bool:
    if is_namesake or path.stat().st_size > MAX_BYTES:
        return is_namesake
    return _edits_in(path.read_bytes()) in edits


def _edits_in(content: bytes) -> tuple[object, ...] | None:
    with suppress(GraftError):
        return tuple((edit.name, *edit.hunks) for edit in parse_diff(content))
    return None


def _looks_like_a_change(path: Path) -> bool:
    if path.name.startswith("."):
        return is_diff_name(path.name)
    names = (path.name, *_listing(path))
    return "vllm" in names or any(is_diff_name(name.rstrip("~#")) for name in names)


def _listing(folder: Path) -> list[str]:
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        return sorted(os.listdir(folder))
    return []
