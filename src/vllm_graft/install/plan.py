"""Works out stock + kit, in memory."""

from __future__ import annotations

from dataclasses import dataclass, replace

from vllm_graft.errors import GraftError, Problem
from vllm_graft.install.checks import check_result
from vllm_graft.install.diffs import lay_diff
from vllm_graft.install.loader import lay_loader
from vllm_graft.install.overrides import extends_stock, lay_override
from vllm_graft.install.state import AppliedChange
from vllm_graft.install.tree import File, Overlay, Tree
from vllm_graft.kit import Diff, Kit, Override, digest_of
from vllm_graft.kit.lock import Pins
from vllm_graft.kit.reader import PACKAGE_DIR
from vllm_graft.runtime.sources import source_hashes


@dataclass(frozen=True)
class Plan:
    """`files` holds what differs from stock, with None for a file that the kit deletes.

    `sources` are the hashes of our own package's files that the digest covers.
    """

    release: str
    digest: str
    changes: list[AppliedChange]
    files: dict[str, File | None]
    sources: dict[str, str]


def plan_kit(kit: Kit, pins: Pins, stock: Tree, release: str) -> Plan:
    """Lay every change over `stock`, or raise with the problems of all that do not fit."""
    tree = Overlay(stock)
    applied: list[AppliedChange] = []
    problems: list[Problem] = []
    extended: set[str] = set()
    for change in kit.changes_for(release):
        attempt = Overlay(tree)
        notes: list[str] = []
        try:
            if isinstance(change, Override):
                lay_override(attempt, change, release, pins)
                if extends_stock(change):
                    extended.add(change.target)
            elif isinstance(change, Diff):
                notes = lay_diff(attempt, change, extended)
        except GraftError as error:
            found = error.within(change=change.name).problems
            problems += [_after(problems, problem) for problem in found]
            continue
        tree.changed.update(attempt.changed)
        paths = sorted(attempt.changed)
        applied.append(AppliedChange(change.name, change.form, change.sha256, paths, notes))

    for path, name in {path: c.name for c in applied for path in c.files}.items():
        try:
            check_result(tree, path)
        except GraftError as error:
            problems += error.within(change=name).problems
    if problems:
        raise GraftError(*problems)

    lay_loader(tree)
    files = {p: file for p, file in sorted(tree.changed.items()) if _differs(file, stock.read(p))}
    return Plan(release, digest_of(kit, release), applied, files, source_hashes(PACKAGE_DIR))


def _after(earlier: list[Problem], problem: Problem) -> Problem:
    """A change may fail only because it builds on one that failed before it."""
    cause = next((p for p in earlier if problem.file and p.file == problem.file), None)
    if cause is None:
        return problem
    hint = f"fix {cause.change} first, as this may depend on it, then run `graft apply --dry-run`"
    return replace(problem, hint=hint)


def _differs(file: File | None, stock: File | None) -> bool:
    return not file.same_as(stock) if file else stock is not None
