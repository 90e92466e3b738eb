"""Changes to a kit, made in memory so that they can be planned before anything is written."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from vllm_graft.authoring.kit_files import Writes
from vllm_graft.errors import Problem, UsageError
from vllm_graft.kit import Diff, Kit, is_kit, read_kit
from vllm_graft.kit.header import diff_header
from vllm_graft.kit.lock import LOCK_FILE, format_pins
from vllm_graft.kit.reader import PATCHES_DIR
from vllm_graft.kit.series import SERIES_FILE, is_diff_name, listed_name, series_line
from vllm_graft.kit.text import decode, encode, without_comment

_NAME = re.compile(r"\w[\w.+@=,-]{0,199}")


def kit_or_empty(root: Path) -> Kit:
    """The kit in `root`, where the first diff may be about to make one."""
    try:
        kit = read_kit(root)
    except UsageError:
        return Kit(root, frozenset(), (), ())
    if not is_kit(root):
        message = f"{root} holds diffs or modules, and is not a kit yet"
        raise UsageError(Problem(message, "pass --kit with a new folder, or run `graft pin`"))
    return kit


def release_prefix(release: str) -> str:
    return f"{PATCHES_DIR}/{release}/"


def prefix_of(diff: Diff) -> str:
    """The folder whose `series` would list a diff. It is "" in a quilt folder."""
    if diff.release:
        return release_prefix(diff.release)
    return f"{PATCHES_DIR}/" if diff.name.startswith(f"{PATCHES_DIR}/") else ""


def diff_file_name(name: str) -> str:
    """A name that the user typed, as a file that a `series` can list."""
    if not _NAME.fullmatch(name):
        message = f"{name!r} cannot name a diff"
        raise UsageError(Problem(message, "choose a name of letters, digits, dots and dashes"))
    return name if is_diff_name(name) else f"{name}.patch"


def new_diff(kit: Kit, file_name: str, release: str | None, content: bytes) -> Diff:
    is_quilt_folder = (kit.root / SERIES_FILE).exists() and not (kit.root / PATCHES_DIR).exists()
    prefix = release_prefix(release) if release else "" if is_quilt_folder else f"{PATCHES_DIR}/"
    return Diff(prefix + file_name, release, diff_header(content), content)


def with_diff(kit: Kit, diff: Diff) -> tuple[Kit, Writes]:
    """The kit with `diff` in place of its namesake, or else last in its folder."""
    writes: Writes = {diff.name: diff.content}
    if any(other.name == diff.name for other in kit.diffs):
        diffs = [replace(diff, reverse=d.reverse) if d.name == diff.name else d for d in kit.diffs]
    else:
        diffs = sorted([*kit.diffs, diff], key=lambda other: other.release is not None)
        writes |= series_with(kit, prefix_of(diff), [diff.name.removeprefix(prefix_of(diff))])
    return replace(kit, diffs=tuple(diffs)), writes


def series_with(kit: Kit, prefix: str, names: list[str]) -> Writes:
    """The folder's `series`, with these entries at its end. None if names give that order."""
    series = prefix + SERIES_FILE
    if (kit.root / series).exists():
        text = decode((kit.root / series).read_bytes())
    else:
        present = [d.name.removeprefix(prefix) for d in kit.diffs if prefix_of(d) == prefix]
        text, names = "", [*present, *names]
        if names == sorted(names) and all(is_diff_name(n) and "/" not in n for n in names):
            return {}
    return {series: _appended(text, list(map(series_line, names)))}


def series_without(kit: Kit, prefix: str, names: list[str]) -> Writes:
    """The folder's `series`, if it has one, without these diffs."""
    series = prefix + SERIES_FILE
    if not (names and (kit.root / series).exists()):
        return {}
    lines, gone = decode((kit.root / series).read_bytes()).splitlines(keepends=True), set(names)
    text = "".join(line for line in lines if listed_name(without_comment(line)) not in gone)
    return {series: encode(text) if text.strip() else None}


def remembering(kit: Kit, release: str) -> Writes:
    """The lock with one more release that the kit fits, so that `check` knows where to start."""
    if release in {*kit.releases, *kit.fitted}:
        return {}
    lock = kit.root / LOCK_FILE
    if not lock.exists():
        return {LOCK_FILE: format_pins({}, [release])}
    return {LOCK_FILE: _appended(decode(lock.read_bytes()), [f"{release} fitted"])}


def _appended(text: str, lines: list[str]) -> bytes:
    end = "\r\n" if "\r\n" in text else "\n"
    separator = end if text and not text.endswith("\n") else ""
    return encode(text + separator + "".join(line + end for line in lines))
