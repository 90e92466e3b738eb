"""Holds a kit against a release's symbols: what is missing, and what has changed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from vllm_graft.authoring.history import History, extends
from vllm_graft.authoring.render import Files
from vllm_graft.errors import Problem
from vllm_graft.install.operations import Warn
from vllm_graft.install.overrides import extends_stock
from vllm_graft.install.tree import File, Overlay, Tree
from vllm_graft.kit import Change, Override
from vllm_graft.symbols.changed import Changed, changed_symbols
from vllm_graft.symbols.gaps import Edit, Gap, change_needs, undefined, unmet
from vllm_graft.symbols.index import Index
from vllm_graft.symbols.needs import Need
from vllm_graft.symbols.ours import runtime_needs
from vllm_graft.symbols.syntax import collector_paused

RUNTIME = "vllm-graft's runtime"


@dataclass(frozen=True)
class Effect:
    """The files that a change writes over `before`, which is stock with the earlier changes."""

    change: Change
    before: Tree
    files: Files

    @cached_property
    def edits(self) -> list[Edit]:
        return [
            Edit(
                path,
                (self.before.read(path) or File(b"")).data,
                file.data,
                isinstance(self.change, Override) and extends(self.change, file),
            )
            for path, file in self.files.items()
            if file and path.endswith(".py")
        ]

    @cached_property
    def needs(self) -> list[Need]:
        return change_needs(self.edits, self.change.header.depends if self.files else ())

    def gaps(self, index: Index, release: str) -> list[Gap]:
        """`index` is of stock with the whole kit."""
        names = (gap for edit in self.edits for gap in undefined(edit, index))
        return [*unmet(self.needs, index, release), *names]


def index_of(stock: Tree, effects: Iterable[Effect]) -> Index:
    tree, extensions = Overlay(stock), dict[str, list[bytes]]()
    for effect in effects:
        extended = {edit.path: edit.after for edit in effect.edits if edit.extends}
        tree.changed |= {path: file for path, file in effect.files.items() if path not in extended}
        for path, source in extended.items():
            extensions.setdefault(path, []).append(source)
    return Index(tree, extensions)


def runtime_gaps(index: Index, release: str) -> list[Gap]:
    """Every kit carries the runtime."""
    return unmet(runtime_needs(), index, release)


@collector_paused()
def missing_symbols(
    changes: Sequence[Change], stock: Tree, release: str, warn: Warn
) -> list[Problem]:
    """For a kit on a release that it has been fitted to. Changes that do not apply are left out."""
    effects = list(_effects(changes, History(changes, stock, release, {})))
    index = index_of(stock, effects)
    found = dict.fromkeys(runtime_gaps(index, release), RUNTIME)
    for effect in effects:
        found |= {
            gap: effect.change.name for gap in effect.gaps(index, release) if gap not in found
        }
    warn_of_unparsed(index, warn)
    return [Problem(str(gap), way_out(gap), name) for gap, name in found.items()]


def way_out(gap: Gap) -> str:
    if gap.file.startswith("vllm_graft/"):
        return (
            "use a vllm-graft that supports this release; to add that support, correct the "
            "declaration, or list the symbol's other name in vllm_graft/runtime/renames.py"
        )
    return "correct the change, or limit it to other releases with a Releases field"


def warn_of_unparsed(index: Index, warn: Warn) -> None:
    for path in sorted(index.unparsed):
        warn(f"this Python cannot parse {path}, so its symbols are not checked")


def declared(effects: Iterable[Effect]) -> list[tuple[Need, str]]:
    """Each declaration with its user. The runtime's interest only a kit that uses our adapters."""
    found = [
        (need, need.path if need.path.startswith("vllm_graft/") else effect.change.name)
        for effect in effects
        for need in effect.needs
        if need.is_declared
    ]
    if any(user.startswith("vllm_graft/") for _, user in found):
        found += ((need, need.path) for need in runtime_needs() if need.is_declared)
    return found


def changed_between(
    declarations: Iterable[tuple[Need, str]], old: Tree, new: Tree
) -> list[Changed]:
    symbols = ((need.symbol, user) for need, user in declarations)
    return changed_symbols(symbols, Index(old), Index(new))


def _effects(changes: Sequence[Change], history: History) -> Iterator[Effect]:
    for change in changes:
        if step := history.steps.get(change.name):
            files = step.changed
            if isinstance(change, Override) and extends_stock(change):
                files = {change.target: File(change.content)}
            yield Effect(change, step.base, files)
