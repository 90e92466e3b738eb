"""Holds a kit against a release's symbols: what is missing, and what has changed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from vllm_graft.errors import GraftError, Problem
from vllm_graft.install import Install
from vllm_graft.install.diffs import lay_diff
from vllm_graft.install.neighbours import placed
from vllm_graft.install.operations import Warn, reading
from vllm_graft.install.overrides import extends_stock
from vllm_graft.install.tree import File, Overlay, Tree
from vllm_graft.kit import Change, Diff, Kit, Override
from vllm_graft.kit.header import override_header
from vllm_graft.kit.stack import Stack, as_stack
from vllm_graft.runtime.seam import Symbol
from vllm_graft.symbols.changed import Declared
from vllm_graft.symbols.extending import stock_needs
from vllm_graft.symbols.gaps import Edit, Gap, change_needs, undefined, unmet
from vllm_graft.symbols.index import Index
from vllm_graft.symbols.needs import Need
from vllm_graft.symbols.ours import runtime_needs
from vllm_graft.symbols.syntax import collector_paused

RUNTIME = "vllm-graft's runtime"


class Effect:
    """The files that a change writes over `before`, which is stock with the earlier changes.

    `depends` stands in for a diff's Depends field. `kit` is set in a stack of several.
    """

    def __init__(
        self,
        change: Change,
        before: Tree,
        files: Mapping[str, File | None],
        depends: str | None = None,
    ) -> None:
        self.change, self.files, self.depends = change, dict(files), depends
        self.kit: str | None = None
        self.edits = [
            Edit(
                path,
                (before.read(path) or File(b"")).data,
                file.data,
                isinstance(change, Override) and extends_stock(replace(change, content=file.data)),
            )
            for path, file in files.items()
            if file and path.endswith(".py")
        ]

    @property
    def label(self) -> str:
        return f"{self.kit}: {self.change.name}" if self.kit else self.change.name

    def lay(self, tree: Overlay) -> None:
        """An extending override leaves the stock source in place, as a diff edits that."""
        extended = {edit.path for edit in self.edits if edit.extends}
        tree.changed |= {path: file for path, file in self.files.items() if path not in extended}

    @cached_property
    def needs(self) -> list[Need]:
        if isinstance(self.change, Override):
            # A rebase may have edited the header along with the rest.
            depends = [name for edit in self.edits for name in _depends(edit.after)]
        else:
            listed = self.change.header.depends if self.depends is None else self.depends.split()
            depends = [*listed] if self.files else []
        return change_needs(self.edits, depends)

    def gaps(self, index: Index, release: str) -> list[Gap]:
        """`index` is of stock with the whole kit."""
        found = unmet(self.needs, index, release)
        for edit in self.edits:
            if edit.extends:
                needs = stock_needs(edit.after, edit.path)
                found += unmet(needs, index.before(edit.path, edit.after), release)
            else:
                found += undefined(edit, index)
        return found


def index_of(stock: Tree, effects: Iterable[Effect]) -> Index:
    tree, extensions = Overlay(stock), dict[str, list[bytes]]()
    packages: set[str] = set()
    for effect in effects:
        packages |= {path.partition("/")[0] for path in effect.files}
        packages |= packages_of(need.symbol for need in effect.needs if need.is_declared)
        effect.lay(tree)
        for edit in (edit for edit in effect.edits if edit.extends):
            extensions.setdefault(edit.path, []).append(edit.after)
    return Index(tree, extensions, packages - {"vllm"})


def packages_of(symbols: Iterable[Symbol]) -> set[str]:
    return {symbol.homes[0][0].partition(".")[0] for symbol in symbols} - {"", "vllm"}


def effects_of(stack: Stack, stock: Tree, release: str) -> Iterator[Effect]:
    """Those of the changes that apply. Planning reports the others."""
    tree = Overlay(stock)
    aimed = Stack(tuple(replace(layer, kit=placed(layer.kit, stock)) for layer in stack.layers))
    for layer, change in aimed.changes_for(release):
        step = Overlay(tree)
        if isinstance(change, Override):
            step.changed[change.target] = File(change.content)
        elif isinstance(change, Diff):
            try:
                lay_diff(step, change, ())
            except GraftError:
                continue
        effect = Effect(change, tree, step.changed)
        effect.kit = layer.name if stack.layers[1:] else None
        effect.lay(tree)
        yield effect


def runtime_gaps(index: Index, release: str) -> list[Gap]:
    """Every kit carries the runtime."""
    return unmet(runtime_needs(), index, release)


@collector_paused()
def missing_symbols(kits: Kit | Stack, stock: Tree, release: str, warn: Warn) -> list[Problem]:
    """For kits on a release that they accept. Changes that do not apply are left out."""
    return all_missing(list(effects_of(as_stack(kits), stock, release)), stock, release, warn)


def require_symbols(install: Install, kits: Kit | Stack, warn: Warn) -> None:
    """A pin vouches for an override, and so for what it takes. It says nothing of our runtime."""
    with reading(install, warn) as stock:
        found = missing_symbols(kits, stock, install.release, warn)
    if problems := [problem for problem in found if problem.change != RUNTIME]:
        raise GraftError(*problems)


def all_missing(
    effects: Sequence[Effect], stock: Tree, release: str, warn: Warn, lower: Sequence[Effect] = ()
) -> list[Problem]:
    """A gap in an adapter is listed under the first change that reaches it."""
    index = index_of(stock, [*lower, *effects])
    problems, seen = problems_of(runtime_gaps(index, release), RUNTIME), set[Gap]()
    for effect in effects:
        gaps = [gap for gap in effect.gaps(index, release) if gap not in seen]
        problems += problems_of(gaps, effect.change.name, effect.kit)
        seen.update(gap for gap in gaps if gap.file)
    warn_of_unparsed(index, warn)
    return problems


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


def declarations(effects: Iterable[Effect]) -> list[Declared]:
    """Our runtime's are of interest only to a kit that uses our adapters."""
    found = [
        (need.symbol, need.path if need.path.startswith("vllm_graft/") else effect.label)
        for effect in effects
        for need in effect.needs
        if need.is_declared
    ]
    if any(user.startswith("vllm_graft/") for _, user in found):
        found += ((need.symbol, need.path) for need in runtime_needs() if need.is_declared)
    return found


def problems_of(gaps: Iterable[Gap], owner: str, kit: str | None = None) -> list[Problem]:
    return [Problem(str(gap), way_out(gap), owner, kit=kit) for gap in gaps]


def _depends(override: bytes) -> tuple[str, ...]:
    try:
        return override_header(override).depends
    except GraftError:
        # Reading the kit reports a faulty header.
        return ()
