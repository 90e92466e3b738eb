"""Changes to a kit, made in memory so that they can be planned before anything is written."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from vllm_graft.authoring.kit_files import Writes
from vllm_graft.errors import Problem, UsageError
from vllm_graft.kit import Diff, Kit, is_kit, read_kit
from vllm_graft.kit.header import diff_header
from vllm_graft.kit.reader import PATCHES_DIR
from vllm_graft.kit.series import SERIES_FILE, is_diff_name
from vllm_graft.kit.text import decode, encode

_NAME = re.compile(r"\w[\w.+@=,-]{0,199}")


def kit_or_empty(root: Path) -> Kit:
    """The kit in `root`, where the first diff may be about to make one."""
    return read_kit(root) if is_kit(root) else Kit(root, frozenset(), (), ())


def patches_folder(release: str | None) -> str:
    return f"{PATCHES_DIR}/{release}" if release else PATCHES_DIR


def diff_file_name(name: str) -> str:
    """A name that the user typed, as a file that a `series` can list."""
    if not _NAME.fullmatch(name):
        message = f"{name!r} cannot name a diff"
        raise UsageError(Problem(message, "choose a name of letters, digits, dots and dashes"))
    return name if is_diff_name(name) else f"{name}.patch"


def new_diff(file_name: str, release: str | None, content: bytes) -> Diff:
    return Diff(f"{patches_folder(release)}/{file_name}", release, diff_header(content), content)


def with_diff(kit: Kit, diff: Diff) -> tuple[Kit, Writes]:
    """The kit with `diff` in place of its namesake, or else last in its folder."""
    writes: Writes = {diff.name: diff.content}
    if any(other.name == diff.name for other in kit.diffs):
        diffs = [diff if other.name == diff.name else other for other in kit.diffs]
    else:
        diffs = sorted([*kit.diffs, diff], key=lambda other: other.release is not None)
        writes |= _listed_last(kit, diff)
    return replace(kit, diffs=tuple(diffs)), writes


def series_of(names: list[str]) -> bytes:
    return encode("".join(f"{name}\n" for name in names))


def _listed_last(kit: Kit, diff: Diff) -> Writes:
    folder = patches_folder(diff.release)
    series = f"{folder}/{SERIES_FILE}"
    siblings = [other for other in (*kit.diffs, diff) if other.release == diff.release]
    names = [other.name.removeprefix(f"{folder}/") for other in siblings]
    if not (kit.root / series).exists():
        return {} if names == sorted(names) else {series: series_of(names)}
    text = decode((kit.root / series).read_bytes())
    end = "\r\n" if "\r\n" in text else "\n"
    separator = end if text and not text.endswith("\n") else ""
    return {series: encode(f"{text}{separator}{names[-1]}{end}")}
