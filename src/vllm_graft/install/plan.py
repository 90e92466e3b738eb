"""Works out stock + a stack of kits, in memory."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from vllm_graft.errors import GraftError, Problem, refusal
from vllm_graft.install.checks import check_result, compiles
from vllm_graft.install.diffs import lay_diff
from vllm_graft.install.loader import lay_loader
from vllm_graft.install.namespaces import clashing_names
from vllm_graft.install.neighbours import placed
from vllm_graft.install.notes import Present
from vllm_graft.install.overrides import Unpinned, extends_stock, lay_override, pins_by_path
from vllm_graft.install.state import AppliedChange
from vllm_graft.install.tree import File, Overlay, Tree
from vllm_graft.kit import Change, Diff, Kit, Override
from vllm_graft.kit.digest import digest_with
from vllm_graft.kit.lock import Pins
from vllm_graft.kit.reader import PACKAGE_DIR
from vllm_graft.kit.stack import Layer, Stack
from vllm_graft.runtime.layout import KEPT_SUFFIX, kept_path
from vllm_graft.runtime.sources import source_hashes

_ON_STOCK = Stack()


@dataclass(frozen=True)
class Plan:
    """`files` holds what differs from stock, with None for a file that the kits delete.

    `sources` are the hashes of our own package's files that may run in vLLM. `redundant` has
    the labels of the diffs of which the tree already had every part. `kits` are the kits' names.
    """

    release: str
    digest: str
    changes: list[AppliedChange]
    files: dict[str, File | None]
    sources: dict[str, str]
    redundant: tuple[str, ...] = ()
    kits: tuple[str, ...] = ()


def plan_stack(stack: Stack, stock: Tree, release: str) -> Plan:
    """Lay every change over `stock`, or raise with the problems of all that do not fit."""
    return _Planner(stack, stock, release).plan()


def plan_kit(kit: Kit, pins: Pins, stock: Tree, release: str, below: Stack = _ON_STOCK) -> Plan:
    """The same for `kit` on top of `below`, with pins that need not be in its lock yet."""
    return _Planner(below.plus(kit), stock, release, pins).plan()


def beneath(below: Stack, stock: Tree, release: str) -> Overlay:
    """What the diffs of a kit on top of `below` meet. An extended module is its kept file."""
    planner = _Planner(below, stock, release, names_kits=True)
    changed, tree = planner.result().changed, Overlay(stock)
    tree.changed = {
        path: changed[kept_path(path)] if path in planner.extended else file
        for path, file in changed.items()
        if not path.endswith(KEPT_SUFFIX)
    }
    return tree


class _Version(NamedTuple):
    """A file as one change left it."""

    kit: str
    change: str
    file: File | None


class _Planner:
    def __init__(
        self,
        stack: Stack,
        stock: Tree,
        release: str,
        top_pins: Pins | None = None,
        *,
        names_kits: bool = False,
    ) -> None:
        self._stack, self._stock, self._release, self._top_pins = stack, stock, release, top_pins
        self._names_kits = names_kits or len(stack.layers) > 1
        self._tree = Overlay(stock)
        self.extended: dict[str, list[_Version]] = {}
        self._versions: dict[str, list[_Version]] = {}
        self._applied: list[AppliedChange] = []
        self._redundant: list[str] = []
        self._problems: list[Problem] = []
        self._first_failures: dict[str, str] = {}

    def plan(self) -> Plan:
        tree, stack, release = self.result(), self._stack, self._release
        lay_loader(tree)
        changed = sorted(tree.changed.items())
        files = {path: file for path, file in changed if _differs(file, self._stock.read(path))}
        sources = source_hashes(PACKAGE_DIR)
        digest = digest_with(stack, release, sources)
        redundant, kits = tuple(self._redundant), tuple(stack.names)
        return Plan(release, digest, self._applied, files, sources, redundant, kits)

    def result(self) -> Overlay:
        """The tree with every change in it, and without the loader."""
        for layer in self._stack.layers:
            try:
                self._lay_kit(layer)
            except GraftError as error:
                raise self._placed(error, layer.name) from None
        for path, history in self._versions.items():
            try:
                check_result(self._tree, path)
            except GraftError as error:
                kit, change, _ = _culprit(path, history)
                self._problems += self._placed(error, kit, change).problems
        if self._problems:
            raise GraftError(*self._problems)
        return self._tree

    def _lay_kit(self, layer: Layer) -> None:
        given = self._top_pins if layer is self._stack.layers[-1] else None
        pins = pins_by_path(layer.pins if given is None else given)
        for change in placed(layer.kit, self._tree).changes_for(self._release):
            attempt = Overlay(self._tree)
            try:
                if isinstance(change, Override):
                    notes = self._lay_override(attempt, layer, change, pins.get(change.target, {}))
                else:
                    assert isinstance(change, Diff)
                    notes = lay_diff(attempt, change, self.extended)
            except GraftError as error:
                self._note_failure(error, layer, change)
            else:
                self._accept(attempt, layer, change, notes)

    def _lay_override(
        self, attempt: Overlay, layer: Layer, override: Override, pins: Pins
    ) -> list[str]:
        path, extends = override.target, extends_stock(override)
        lower = self._versions[path][-1] if path in self._versions else None
        if lower and not (extends or (lower.file and lower.file.data == override.content)):
            raise refusal(
                f"it replaces the whole file, which would undo {lower.kit}: {lower.change}",
                "make it a diff, or an override that calls run_stock, then run `graft apply`",
                file=path,
            )
        if lower and not extends:
            return [Present(f"{path}: {lower.kit} has the same file", path)]
        if lower and not lower.file:
            hint = "remove one of the two, then run `graft apply`"
            raise refusal(f"{lower.kit}: {lower.change} deletes this file", hint, file=path)
        for earlier in self.extended.get(path, ()):
            self._require_own_names(override, earlier)
        notes = lay_override(attempt, override, self._release, pins)
        if extends:
            version = _Version(layer.name, override.name, attempt.changed[path])
            self.extended.setdefault(path, []).append(version)
        return notes

    def _require_own_names(self, override: Override, earlier: _Version) -> None:
        stock = self._tree.read(kept_path(override.target))
        assert stock and earlier.file
        if names := ", ".join(clashing_names(stock.data, earlier.file.data, override.content)):
            raise refusal(
                f"it runs in one namespace with {earlier.kit}: {earlier.change}, "
                f"and both define {names}",
                "choose other names in this override, then run `graft apply`",
                file=override.target,
            )

    def _accept(self, attempt: Overlay, layer: Layer, change: Change, notes: list[str]) -> None:
        is_idle = not any(_differs(f, self._tree.read(p)) for p, f in attempt.changed.items())
        if is_idle and any(isinstance(note, Present) for note in notes):
            self._redundant.append(self._stack.label(layer.name, change.name))
        self._tree.changed.update(attempt.changed)
        for path, file in attempt.changed.items():
            self._versions.setdefault(path, []).append(_Version(layer.name, change.name, file))
        paths = sorted(attempt.changed)
        applied = AppliedChange(change.name, change.form, change.sha256, paths, notes, layer.name)
        self._applied.append(applied)

    def _note_failure(self, error: GraftError, layer: Layer, change: Change) -> None:
        problems = self._placed(error, layer.name, change.name).problems
        if isinstance(error, Unpinned) and layer is not self._stack.layers[-1]:
            hint = f"check that the override suits it, then pin {layer.name} as the last --kit"
            problems = tuple(replace(problem, hint=hint) for problem in problems)
        self._problems += (self._explained(problem, layer) for problem in problems)
        for path in filter(None, (problem.file for problem in problems)):
            self._first_failures.setdefault(path, self._stack.label(layer.name, change.name))

    def _explained(self, problem: Problem, layer: Layer) -> Problem:
        """A change may fail only because of one before it: a failed one, or another kit's."""
        path = problem.file or ""
        if cause := self._first_failures.get(path):
            hint = f"fix {cause} first, as this may depend on it, then run `graft apply --dry-run`"
            return replace(problem, hint=hint)
        stock = self._stock.read(path) if problem.hunk and path in self._versions else None
        versions = self._versions.get(kept_path(path) if path in self.extended else path, ())
        lower = (v for v in versions if stock and v.kit != layer.name and _differs(v.file, stock))
        if found := next(lower, None):
            remark = f"\n  {found.kit}: {found.change} changes this file first"
            return replace(problem, message=problem.message + remark)
        return problem

    def _placed(self, error: GraftError, kit: str, change: str | None = None) -> GraftError:
        return error.within(change=change, kit=kit if self._names_kits else None)


def _culprit(path: str, history: list[_Version]) -> _Version:
    """The change since which a file has not compiled, or else the last to touch it."""
    culprit = history[-1]
    for version in reversed(history):
        if version.file is None or compiles(version.file, path):
            break
        culprit = version
    return culprit


def _differs(file: File | None, stock: File | None) -> bool:
    return not file.same_as(stock) if file else stock is not None
