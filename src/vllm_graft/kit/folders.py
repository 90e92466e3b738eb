"""Where a folder keeps its diffs and overrides: in the kit's layout, or as its owner had them."""

from __future__ import annotations

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from vllm_graft.errors import refusal
from vllm_graft.kit.ignored import is_litter
from vllm_graft.kit.lock import LOCK_FILE, read_pins
from vllm_graft.kit.releases import is_release
from vllm_graft.kit.series import SERIES_FILE, is_diff_name

OVERRIDES_DIR = "vendor_overrides"
PATCHES_DIR = "patches"
# There while add, capture or rebase writes to a kit.
KIT_JOURNAL = ".graft-journal"

_NOTE_SUFFIXES = (".md", ".rst")
_PROJECT_MARKS = ("pyproject.toml", "setup.py", "pyvenv.cfg")
_WORKING_TREE_MARKS = (".pc", "vllm/.pc", "vllm/.git", "vllm/vllm", "vllm/version.py")
# More than this is a home folder or the like.
_MOST_LOOSE_FILES = 2000


def has_layout(root: Path) -> bool:
    return (root / OVERRIDES_DIR).is_dir() or (root / PATCHES_DIR).is_dir()


def is_kit(folder: Path) -> bool:
    """Whether a folder says by itself that it is a kit. `graft pin` makes a plain folder say so."""
    return has_layout(folder) or any((folder / name).is_file() for name in (SERIES_FILE, LOCK_FILE))


def loose_diff_files(root: Path) -> list[str]:
    """The files of a kit whose own folder is its `patches/`, as quilt's is. Else none."""
    if not (root / SERIES_FILE).is_file():
        names = [] if has_layout(root) else _names(root)
        return [name for name in names if is_diff_name(name) and (root / name).is_file()]
    return list(files(root, skip=(OVERRIDES_DIR, PATCHES_DIR, "vllm")))


def loose_overrides(root: Path) -> dict[str, str]:
    """Each target by its file, in a kit whose own folder is its `vendor_overrides/`. Else none.

    Beside the kit's own layout, files that could be something else count only if one is pinned.
    """
    if _is_working_tree(root):
        return {}
    shared = root / OVERRIDES_DIR
    pinned = {path for _, path in read_pins(root) if not os.path.isfile(shared / path)}
    if (root / "vllm").is_dir():
        found = [f"vllm/{name}" for name in files(root / "vllm")]
        may_be_a_copy = has_layout(root) and ("vllm/__init__.py" in found or shared.is_dir())
        return {} if may_be_a_copy and pinned.isdisjoint(found) else {name: name for name in found}
    is_adopted = any(os.path.isfile(root / path.removeprefix("vllm/")) for path in pinned)
    is_project = has_layout(root) or any((root / name).exists() for name in _PROJECT_MARKS)
    if is_project and not is_adopted:
        return {}
    below = files(root, skip=(OVERRIDES_DIR, PATCHES_DIR, "tests"))
    found = list(islice(below, _MOST_LOOSE_FILES))
    if len(found) == _MOST_LOOSE_FILES:
        return {}
    if any(name == SERIES_FILE or is_diff_name(name) for name in found):
        found = [name for name in found if name.endswith(".py")]
        # Beside diffs and no folder of modules, a script is likelier to apply them.
        if not is_adopted and not any("/" in name for name in found):
            return {}
    modules = (name for name in found if "/" in name or name.endswith(".py"))
    return {name: f"vllm/{name}" for name in modules if not (is_note(name) or is_diff_name(name))}


def release_folders(root: Path) -> set[str]:
    folders = (root / OVERRIDES_DIR, root / PATCHES_DIR)
    return {n for top in folders for n in _names(top) if is_release(n) and (top / n).is_dir()}


def files(folder: Path, skip: tuple[str, ...] = ()) -> Iterator[str]:
    """Paths below `folder`, by name, without what editors and Python leave behind."""
    for name in _names(folder):
        if not os.path.isdir(f"{folder}/{name}"):
            yield name
        elif name not in skip:
            if os.path.islink(folder / name) and folder.resolve().is_relative_to(
                (folder / name).resolve()
            ):
                fault = "this link leads to a folder that holds it"
                raise refusal(fault, "remove it, then run `graft apply`", file=str(folder / name))
            yield from (f"{name}/{below}" for below in files(folder / name))


def is_note(path: str) -> bool:
    is_lock = path == LOCK_FILE
    return (
        is_lock or path.endswith(_NOTE_SUFFIXES) or Path(path).stem.upper() in ("README", "LICENSE")
    )


def _names(folder: Path) -> list[str]:
    names = sorted(os.listdir(folder)) if folder.is_dir() else []
    return [name for name in names if not is_litter(name)]


def _is_working_tree(root: Path) -> bool:
    """Whether `vllm/` here is the package itself, and not files to lay over it."""
    is_site = any(root.glob("vllm-*.dist-info"))
    return is_site or any((root / mark).exists() for mark in _WORKING_TREE_MARKS)
