"""Carries one diff to another release: as it is written if that is safe, else by merge."""

from __future__ import annotations

from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

from vllm_graft.authoring.crossing import Crossing
from vllm_graft.authoring.renames import Renamed, telling_lines
from vllm_graft.authoring.render import Files, differing, lines_of, same
from vllm_graft.authoring.verdicts import Carried, Verdict
from vllm_graft.errors import GraftError, Problem
from vllm_graft.install.diffs import Moved, Present, lay_diff
from vllm_graft.install.targets import Targets
from vllm_graft.install.tree import Overlay, Tree
from vllm_graft.kit import Diff
from vllm_graft.kit.hunk import Hunk
from vllm_graft.kit.text import encode


@dataclass(frozen=True)
class _Attempt:
    """What `apply` makes of the diff."""

    files: Files = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    problems: tuple[Problem, ...] = ()


def carry_diff(crossing: Crossing, diff: Diff, *, always_merge: bool) -> Carried:
    """`always_merge` also catches a hunk that fits only a twin of the code that it was for."""
    carried = Carried(diff, Verdict.CONFLICTS)
    attempt = _attempt(crossing.tree, diff, {})
    step = crossing.step(diff) if attempt.problems or always_merge else None
    if attempt.problems:
        paths = (problem.file for problem in attempt.problems if problem.file)
        carried.failed_at = next(filter(crossing.tree.read, paths), None)
        _follow_renames(crossing, diff, carried, attempt, step)
        if carried.renames or step is None:
            attempt = _attempt(crossing.tree, diff, carried.renames, advise=step is None)

    trust_attempt = not attempt.problems
    if step:
        renames_noted = list(carried.notes)
        for path, ours in differing(step.base, step.changed).items():
            crossing.merge_file(carried, path, step.base.read(path), ours)
        if trust_attempt and not _agree(attempt.files, carried.files):
            # Code that moved within its file defeats a merge, and not a hunk.
            trust_attempt = bool(carried.unsettled) and not _has_twins(diff, step)
        if trust_attempt:
            carried.notes, carried.unsettled = renames_noted, []

    if trust_attempt:
        carried.files, carried.fits = attempt.files, not carried.renames
        carried.notes += [note for note in attempt.notes if isinstance(note, Present | Moved)]
        is_partly = any(isinstance(note, Present) for note in attempt.notes)
    else:
        is_partly = bool(step and not carried.unsettled and _has_shrunk(crossing, carried, step))
        if step is None or (carried.files and not carried.unsettled and not is_partly):
            carried.notes += map(str, attempt.problems)
    crossing.check_results(carried)
    carried.verdict = _verdict(carried, is_known=trust_attempt or bool(step), is_partly=is_partly)
    if carried.verdict is Verdict.PARTLY_UPSTREAM:
        for path, file in carried.files.items():
            lines = _size(crossing.tree, {path: file})
            carried.notes.append(f"{path}: still changes {lines} line{'s' * (lines != 1)}")
    if carried.verdict is Verdict.UPSTREAM and not trust_attempt:
        carried.notes.append("the release has every edit, though the lines around them differ")
    return carried


def _verdict(carried: Carried, *, is_known: bool, is_partly: bool) -> Verdict:
    if is_known and not (carried.files or carried.unsettled):
        return Verdict.UPSTREAM
    if carried.renames:
        return Verdict.RENAMED
    if is_partly and not carried.unsettled:
        return Verdict.PARTLY_UPSTREAM
    if not carried.fits:
        return Verdict.CONFLICTS
    return Verdict.MOVED if any(isinstance(n, Moved) for n in carried.notes) else Verdict.APPLIES


def _attempt(tree: Tree, diff: Diff, renames: dict[str, str], *, advise: bool = False) -> _Attempt:
    view = Overlay(Renamed(tree, renames))
    try:
        notes = lay_diff(view, diff, (), advise=advise)
    except GraftError as error:
        return _Attempt(problems=error.problems)
    return _Attempt(differing(tree, {renames.get(p, p): f for p, f in view.changed.items()}), notes)


def _follow_renames(
    crossing: Crossing, diff: Diff, carried: Carried, attempt: _Attempt, step: Overlay | None
) -> None:
    named = {problem.file for problem in attempt.problems if problem.file}
    if step:
        # `apply` reports the first fault of a file's move, under either of its names.
        gone = {path for path in step.changed if crossing.tree.read(path) is None}
        paths = [path for path in named | gone if step.base.read(path)]
    else:
        paths = [path for path in named if path.startswith("vllm/")]
    hunks = _hunks_by_path(diff, step.base if step else crossing.tree)
    for path in sorted(paths):
        was = step.base.read(path) if step else None
        old_lines = "".join(line for hunk in hunks[path] for line in hunk.old)
        crossing.follow(carried, path, was, telling_lines(encode(old_lines)))


def _hunks_by_path(diff: Diff, tree: Tree) -> defaultdict[str | None, list[Hunk]]:
    hunks: defaultdict[str | None, list[Hunk]] = defaultdict(list)
    with suppress(GraftError):
        edits = diff.edits()
        targets = Targets(tree, edits)
        for edit in edits:
            with suppress(GraftError):
                hunks[targets.of(edit)] += edit.hunks
    return hunks


def _agree(one: Files, other: Files) -> bool:
    return one.keys() == other.keys() and all(same(one[path], other[path]) for path in one)


def _has_twins(diff: Diff, step: Overlay) -> bool:
    """Whether a hunk's lines stood in several places of the old release."""
    hunks = _hunks_by_path(diff, step.base)
    for path in step.changed:
        text = "\n" + "".join(lines_of(step.base.read(path)))
        blocks = ("\n" + "".join(hunk.old) for hunk in hunks[path] if hunk.old)
        if any(text.find(block) != text.rfind(block) for block in blocks):
            return True
    return False


def _has_shrunk(crossing: Crossing, carried: Carried, step: Overlay) -> bool:
    """Whether the merged change adds or removes fewer lines than it used to."""
    return _size(crossing.tree, carried.files) < _size(step.base, step.changed)


def _size(before: Tree, files: Files) -> int:
    size = 0
    for path, file in files.items():
        lines = Counter(lines_of(file))
        lines.subtract(lines_of(before.read(path)))
        size += sum(map(abs, lines.values()))
    return size
