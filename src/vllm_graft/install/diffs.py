"""Lays one diff over a tree in memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from vllm_graft.errors import GraftError, Problem, refusal
from vllm_graft.install.hunks import REFRESH, Placement, apply_hunks
from vllm_graft.install.moves import REPOINT, holders, holds, missing_target
from vllm_graft.install.notes import Moved as Moved
from vllm_graft.install.notes import Present as Present
from vllm_graft.install.targets import Targets, require_patchable
from vllm_graft.install.tree import File, Overlay
from vllm_graft.kit import Diff
from vllm_graft.kit.diff import FileEdit, files_left_out
from vllm_graft.kit.limits import MAX_LINES_READ, SPLIT
from vllm_graft.runtime.layout import kept_path

# Looking for a file's code elsewhere reads much of the package.
_MOST_SEARCHES = 5
_MOST_COMMITS_UNDONE = 50
_LONG_LINE = 100


def lay_diff(
    tree: Overlay, diff: Diff, extended: Collection[str], *, advise: bool = True
) -> list[str]:
    """Change `tree`, and return notes for the user.

    `extended` holds the modules whose override runs the kept stock file: edits land on that file.
    Without `advise`, an error does not search the package for code that has moved.
    """
    edits = diff.edits()
    targets = Targets(tree, edits)
    editor = _Editor(tree, targets, extended, advise)
    problems = editor.apply_all(edits, ())
    if problems and (landed := _Editor(tree, targets, extended).landed(edits, problems)):
        editor = _Editor(tree, targets, extended, advise)
        problems = editor.apply_all(edits, landed)
    if problems:
        raise GraftError(*problems)
    if editor.skipped == len(edits):
        raise refusal(
            "nothing in this diff applies to the vllm package",
            "remove it from the kit, then run `graft apply`",
        )
    tree.changed.update(editor.tree.changed)
    unseen = "the diff names it without its content; `diff -N` includes that"
    return editor.notes + [f"skipped {name}: {unseen}" for name in files_left_out(diff.content)]


class _Editor:
    def __init__(
        self, base: Overlay, targets: Targets, extended: Collection[str], advise: bool = True
    ) -> None:
        self.tree = Overlay(base)
        self._targets = targets
        self._extended = extended
        self._advise = advise
        self._searches = self._lines_read = 0
        self.notes: list[str] = []
        self.skipped = 0

    def apply_all(self, edits: Sequence[FileEdit], landed: Collection[int]) -> list[Problem]:
        """`landed` are the indices of edits that the tree is known to have."""
        problems: list[Problem] = []
        for index, edit in enumerate(edits):
            try:
                if index in landed:
                    self._note_landed(edit)
                else:
                    self.apply(edit)
            except GraftError as error:
                problems += error.problems
            if self._lines_read > MAX_LINES_READ:
                raise refusal(f"it edits files of over {MAX_LINES_READ:,} lines in all", SPLIT)
        return problems

    def landed(self, edits: Sequence[FileEdit], problems: Sequence[Problem]) -> set[int]:
        """The commits of a mailbox that a file has, though a later one rewrote their lines.

        They are the longest run from the first that can be undone, last commit first.
        """
        failed = {problem.file for problem in problems}
        commits: dict[str, list[int]] = defaultdict(list)
        for index, edit in enumerate(edits):
            with suppress(GraftError):
                if (path := self._targets.of(edit)) and path in failed and edit.hunks:
                    commits[path].append(index)
        landed: set[int] = set()
        for path, indices in commits.items():
            lengths = range(min(len(indices), _MOST_COMMITS_UNDONE), 1, -1)
            runs = (indices[:length] for length in lengths)
            landed.update(next((r for r in runs if self._has(path, [edits[i] for i in r])), ()))
        return landed

    def _has(self, path: str, edits: Sequence[FileEdit]) -> bool:
        file = self.tree.read(self._landing(path))
        if file is None or any(edit.renames or edit.copies for edit in edits):
            return False
        data = file.data
        for edit in reversed(edits):
            try:
                data, placements = apply_hunks(data, edit.inverse().hunks)
            except GraftError:
                return False
            if any(place.present for place in placements):
                return False
        return True

    def _note_landed(self, edit: FileEdit) -> None:
        path = self._targets.of(edit)
        for number in range(1, len(edit.hunks) + 1):
            text = f"{path}: hunk {number} is already there, with later commits"
            self.notes.append(Present(text, path or "", number))

    def apply(self, edit: FileEdit) -> None:
        source = None
        if edit.renames or edit.copies:
            source, path = self._targets.named(edit.old_name or ""), self._targets.named(edit.name)
            if (source is None) != (path is None):
                raise refusal("it moves a file into or out of the package", REFRESH, file=edit.name)
        else:
            path = self._targets.of(edit)
        if path is None:
            self.notes.append(
                f"skipped {self._targets.display_name(edit.name)}: not part of a wheel"
            )
            self.skipped += 1
            return
        try:
            require_patchable(path)
            self.notes += self._targets.remarks(edit, path)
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
        landing = self._landing(path)
        file = self.tree.read(landing)
        if file is None:
            raise self._missing(edit, path)
        self._lines_read += max(file.data.count(b"\n"), len(file.data) // _LONG_LINE)
        try:
            data, placements = apply_hunks(file.data, edit.hunks)
        except GraftError as error:
            raise self._with_new_home(error, edit, path, file) from None
        self.tree.changed[landing] = File(data, _mode(file.mode, edit))
        for number, place in enumerate(placements, start=1):
            if note := _note(path, number, place, edit.hunks[number - 1].counted):
                self.notes.append(note)

    def _create(self, edit: FileEdit, path: str) -> None:
        data, _ = apply_hunks(b"", edit.hunks)
        existing = self.tree.read(path)
        if existing is None or (not existing.data and edit.old_name):
            mode = existing.mode if existing else File(data).mode
            self.tree.changed[path] = File(data, _mode(mode, edit))
        elif existing.data == data:
            self.notes.append(Present(f"{path}: the new file is already there", path))
        else:
            raise refusal("the diff adds this file, but it exists with other content", REFRESH)

    def _delete(self, edit: FileEdit, path: str) -> None:
        if self.tree.read(path) is None and self._is_gone(edit, path):
            self.notes.append(Present(f"{path}: the deleted file is already gone", path))
            return
        file = self._removable(edit, path)
        if apply_hunks(file.data, edit.hunks)[0]:
            raise refusal("the diff deletes this file, but it holds more than expected", REFRESH)
        self.tree.changed[path] = None

    def _move(self, edit: FileEdit, source: str, path: str) -> None:
        require_patchable(source)
        if self.tree.read(path):
            if self.tree.read(source) or edit.copies:
                raise refusal(f"the diff makes this file from {source}, but it exists", REFRESH)
            self.notes.append(Present(f"{path}: the rename is already there", path))
        else:
            file = self._removable(edit, source)
            self.tree.changed[path] = File(file.data, file.mode)
            if edit.renames:
                self.tree.changed[source] = None
        self._modify(edit, path)

    def _removable(self, edit: FileEdit, path: str) -> File:
        if path in self._extended:
            hint = "remove the override or the diff, then run `graft apply`"
            raise refusal("the diff moves or deletes a file that an override extends", hint)
        file = self.tree.read(path)
        if file is None:
            raise self._missing(edit, path)
        return file

    def _is_gone(self, edit: FileEdit, path: str) -> bool:
        """Whether a missing file was deleted, and not moved unless by this diff."""
        within = "vllm" if self._may_search() else None
        found = holders(self.tree, path, _old_lines(edit), within)
        return not found or not self._targets.paths.isdisjoint(found)

    def _landing(self, path: str) -> str:
        return kept_path(path) if path in self._extended else path

    def _missing(self, edit: FileEdit, path: str) -> GraftError:
        searches = self._advise and self._may_search()
        return missing_target(self.tree, path, _old_lines(edit) if searches else ())

    def _with_new_home(
        self, error: GraftError, edit: FileEdit, path: str, file: File
    ) -> GraftError:
        """Say so if the file has stayed, and the code that the diff changes has left it."""
        if not self._advise or holds(file.data, _old_lines(edit)) or not self._may_search():
            return error
        found = holders(self.tree, path, _old_lines(edit), within=path.rpartition("/")[0])
        if not found:
            return error
        *others, last = error.problems
        message = f"{last.message}\n  the code may have moved to {' or '.join(found[:3])}"
        return GraftError(*others, replace(last, message=message, hint=REPOINT))

    def _may_search(self) -> bool:
        self._searches += 1
        return self._searches <= _MOST_SEARCHES


def _old_lines(edit: FileEdit) -> list[str]:
    return [line for hunk in edit.hunks for line in hunk.old]


def _starts_from_nothing(edit: FileEdit) -> bool:
    """How a diff without /dev/null adds a file: one hunk of additions, from the first line."""
    return len(edit.hunks) == 1 and not edit.hunks[0].old and not edit.hunks[0].new_start


def _mode(mode: int, edit: FileEdit) -> int:
    if edit.executable is None:
        return mode
    return mode | (mode & 0o444) >> 2 if edit.executable else mode & ~0o111


def _note(path: str, number: int, place: Placement, counted: bool) -> str | None:
    hunk, line = f"{path}: hunk {number}", place.start + 1
    if place.present:
        return Present(f"{hunk} is already there, at line {line}", path, number)
    if not counted:
        text = f"{hunk} has no valid line counts; its context is at line {line}"
        return Moved(text, path) if place.offset else text
    if place.offset:
        return Moved(f"{hunk} moved to line {line} ({place.offset:+})", path, number, place.offset)
    return None
