"""Works out stock + kit, in memory."""

from __future__ import annotations

from dataclasses import dataclass, replace

from vllm_graft.errors import GraftError, Problem
from vllm_graft.install.checks import check_result, compiles
from vllm_graft.install.diffs import Present, lay_diff
from vllm_graft.install.loader import lay_loader
from vllm_graft.install.overrides import extends_stock, lay_override
from vllm_graft.install.state import AppliedChange
from vllm_graft.install.tree import File, Overlay, Tree
from vllm_graft.kit import Diff, Kit, Override
from vllm_graft.kit.digest import digest_with
from vllm_graft.kit.lock import Pins
from vllm_graft.kit.reader import PACKAGE_DIR
from vllm_graft.runtime.sources import source_hashes


@dataclass(frozen=True)
class Plan:
    """`files` holds what differs from stock, with None for a file that the kit deletes.

    `sources` are the hashes of our own package's files that the digest covers. `redundant` names
    the diffs of which the tree already had every part.
    """

    release: str
    digest: str
    changes: list[AppliedChange]
    files: dict[str, File | None]
    sources: dict[str, str]
    redundant: tuple[str, ...] = ()


def plan_kit(kit: Kit, pins: Pins, stock: Tree, release: str) -> Plan:
    """Lay every change over `stock`, or raise with the problems of all that do not fit."""
    tree = Overlay(stock)
    applied: list[AppliedChange] = []
    problems: list[Problem] = []
    first_failures: dict[str, str] = {}
    extended: set[str] = set()
    redundant: list[str] = []
    versions: dict[str, list[tuple[str, File | None]]] = {}
    for change in kit.changes_for(release):
        attempt = Overlay(tree)
        notes: list[str] = []
        try:
            if isinstance(change, Override):
                notes = lay_override(attempt, change, release, pins)
                if extends_stock(change):
                    extended.add(change.target)
            elif isinstance(change, Diff):
                notes = lay_diff(attempt, change, extended)
        except GraftError as error:
            found = error.within(change=change.name).problems
            problems += [_after(first_failures, problem) for problem in found]
            first_failures = {p.file: change.name for p in found if p.file} | first_failures
            continue
        is_idle = not any(_differs(file, tree.read(p)) for p, file in attempt.changed.items())
        if is_idle and any(isinstance(note, Present) for note in notes):
            redundant.append(change.name)
        tree.changed.update(attempt.changed)
        paths = sorted(attempt.changed)
        for path in paths:
            versions.setdefault(path, []).append((change.name, attempt.changed[path]))
        applied.append(AppliedChange(change.name, change.form, change.sha256, paths, notes))

    for path, history in versions.items():
        try:
            check_result(tree, path)
        except GraftError as error:
            problems += error.within(change=_culprit(path, history)).problems
    if problems:
        raise GraftError(*problems)

    lay_loader(tree)
    files = {p: file for p, file in sorted(tree.changed.items()) if _differs(file, stock.read(p))}
    sources = source_hashes(PACKAGE_DIR)
    digest = digest_with(kit, release, sources)
    return Plan(release, digest, applied, files, sources, tuple(redundant))


def _culprit(path: str, history: list[tuple[str, File | None]]) -> str:
    """The change since which a file has not compiled, or else the last to touch it."""
    culprit = history[-1][0]
    for name, file in reversed(history):
        if file is None or compiles(file, path):
            break
        culprit = name
    return culprit


def _after(first_failures: dict[str, str], problem: Problem) -> Problem:
    """A change may fail only because it builds on one that failed before it."""
    cause = first_failures.get(problem.file or "")
    if cause is None:
        return problem
    hint = f"fix {cause} first, as this may depend on it, then run `graft apply --dry-run`"
    return replace(problem, hint=hint)


def _differs(file: File | None, stock: File | None) -> bool:
    return not file.same_as(stock) if file else stock is not None
