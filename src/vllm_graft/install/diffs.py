"""Lays one diff over a tree in memory."""

from __future__ import annotations

from collections.abc import Collection

from vllm_graft.errors import GraftError, Problem, refusal
from vllm_graft.install.hunks import REFRESH, Placement, apply_hunks
from vllm_graft.install.targets import Targets, display_name, missing_target, require_patchable
from vllm_graft.install.tree import File, Overlay
from vllm_graft.kit import Diff
from vllm_graft.kit.diff import FileEdit, parse_diff
from vllm_graft.runtime.layout import kept_path


class Present(str):
    """A note that the tree already had a part of the diff. `graft check` goes by the type."""


class Moved(str):
    """A note that a hunk was found at another line."""


def lay_diff(tree: Overlay, diff: Diff, extended: Collection[str]) -> list[str]:
    """Change `tree`, and return notes for the user.

    `extended` holds the modules whose override runs the kept stock file: edits land on that file.
    """
    edits = parse_diff(diff.content)
    editor = _Editor(tree, Targets(tree, edits), extended)
    problems: list[Problem] = []
    for edit in edits:
        try:
            editor.apply(edit)
        except GraftError as error:
            problems += error.problems
    if problems:
        raise GraftError(*problems)
    if editor.skipped == len(edits):
        raise refusal(
            "nothing in this diff applies to the vllm package",
            "remove it from the kit, then run `graft apply`",
        )
    return editor.notes


class _Editor:
    def __init__(self, tree: Overlay, targets: Targets, extended: Collection[str]) -> None:
        self._tree = tree
        self._targets = targets
        self._extended = extended
        self.notes: list[str] = []
        self.skipped = 0

    def apply(self, edit: FileEdit) -> None:
        source = None
        if edit.renames or edit.copies:
            source, path = self._targets.named(edit.old_name or ""), self._targets.named(edit.name)
            if (source is None) != (path is None):
                raise refusal("it moves a file into or out of the package", REFRESH, file=edit.name)
        else:
            path = self._targets.of(edit)
        if path is None:
            self.notes.append(f"skipped {display_name(edit.name)}: not part of a wheel")
            self.skipped += 1
            return
        try:
            require_patchable(path)
            if edit.unsupported:
                hint = "ship the file in vendor_overrides/ instead, then run `graft pin`"
                raise refusal(f"{edit.unsupported} cannot be applied from a diff", hint)
            if source is not None:
                self._move(edit, source, path)
            elif edit.new_name is None:
                self._delete(edit, path)
            elif edit.old_name is None or _starts_from_nothing(edit):
                self._create(edit, path)
            else:
                self._modify(edit, path)
        except GraftError as error:
            raise error.within(file=path) from None

    def _modify(self, edit: FileEdit, path: str) -> None:
        landing = kept_path(path) if path in self._extended else path
        file = self._tree.read(landing)
        if file is None:
            raise missing_target(self._tree, path)
        data, placements = apply_hunks(file.data, edit.hunks)
        self._tree.changed[landing] = File(data, _mode(file.mode, edit))
        for number, place in enumerate(placements, start=1):
            if remark := _remark(place, edit.hunks[number - 1].counted):
                kind = Present if place.present else Moved if place.offset else str
                self.notes.append(kind(f"{path}: hunk {number} {remark}"))

    def _create(self, edit: FileEdit, path: str) -> None:
        data, _ = apply_hunks(b"", edit.hunks)
        existing = self._tree.read(path)
        if existing is None or (not existing.data and edit.old_name):
            mode = existing.mode if existing else File(data).mode
            self._tree.changed[path] = File(data, _mode(mode, edit))
        elif existing.data == data:
            self.notes.append(Present(f"{path}: the new file is already there"))
        else:
            raise refusal("the diff adds this file, but it exists with other content", REFRESH)

    def _delete(self, edit: FileEdit, path: str) -> None:
        file = self._removable(path)
        if apply_hunks(file.data, edit.hunks)[0]:
            raise refusal("the diff deletes this file, but it holds more than expected", REFRESH)
        self._tree.changed[path] = None

    def _move(self, edit: FileEdit, source: str, path: str) -> None:
        require_patchable(source)
        if self._tree.read(path):
            if self._tree.read(source) or edit.copies:
                raise refusal(f"the diff makes this file from {source}, but it exists", REFRESH)
            self.notes.append(Present(f"{path}: the rename is already there"))
        else:
            file = self._removable(source)
            self._tree.changed[path] = File(file.data, file.mode)
            if edit.renames:
                self._tree.changed[source] = None
        self._modify(edit, path)

    def _removable(self, path: str) -> File:
        if path in self._extended:
            hint = "remove the override or the diff, then run `graft apply`"
            raise refusal("the diff moves or deletes a file that an override extends", hint)
        file = self._tree.read(path)
        if file is None:
            raise missing_target(self._tree, path)
        return file


def _starts_from_nothing(edit: FileEdit) -> bool:
    """How a diff without /dev/null adds a file: `@@ -0,0 +1,N @@`."""
    return len(edit.hunks) == 1 and not edit.hunks[0].old and edit.hunks[0].old_start == 0


def _mode(mode: int, edit: FileEdit) -> int:
    if edit.executable is None:
        return mode
    return mode | (mode & 0o444) >> 2 if edit.executable else mode & ~0o111


def _remark(place: Placement, counted: bool) -> str | None:
    if place.present:
        return f"is already there, at line {place.start + 1}"
    if not counted:
        return f"has no valid line counts; its context is at line {place.start + 1}"
    return f"moved to line {place.start + 1} ({place.offset:+})" if place.offset else None
