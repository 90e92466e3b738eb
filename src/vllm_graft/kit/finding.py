"""Finds the kit that a folder is in, as git finds its repository."""

from __future__ import annotations

import os
from pathlib import Path

from vllm_graft.errors import Problem, UsageError
from vllm_graft.kit.folders import OVERRIDES_DIR, PATCHES_DIR, has_layout, is_kit
from vllm_graft.kit.lock import LOCK_FILE


def enclosing_kit(folder: Path) -> Path | None:
    """The nearest kit at or above `folder`.

    A home folder and the top of the disk hold all sorts, so neither is the kit of all below it.
    """
    if not (folder / LOCK_FILE).is_file() and not has_layout(folder) and (kit := _holder(folder)):
        return kit
    outermost = (Path(os.path.expanduser("~")), Path(folder.anchor))
    above = (parent for parent in folder.parents if parent not in outermost)
    return next((found for found in (folder, *above) if is_kit(found)), None)


def require_whole_kit(folder: Path) -> None:
    """Refuse a part of a kit, if taking it for a kit would leave the rest out."""
    if (folder / LOCK_FILE).is_file() or has_layout(folder) or not (kit := _holder(folder)):
        return
    has_both = (kit / OVERRIDES_DIR).is_dir() and (kit / PATCHES_DIR).is_dir()
    if has_both or (kit / LOCK_FILE).is_file():
        raise UsageError(Problem(f"{folder} is only a part of a kit", f"pass --kit {kit}"))


def _holder(folder: Path) -> Path | None:
    """The kit that has `folder` in its `patches/` or `vendor_overrides/`, unless one is nearer."""
    for found in (folder, *folder.parents):
        if found != folder and (has_layout(found) or (found / LOCK_FILE).is_file()):
            return None
        if found.name in (OVERRIDES_DIR, PATCHES_DIR):
            return found.parent
    return None
