"""What a change needs, and which of that a release lacks."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from vllm_graft.runtime.layout import module_name
from vllm_graft.runtime.seam import Symbol
from vllm_graft.symbols.index import Index, is_namespace
from vllm_graft.symbols.needs import Need, needs_of
from vllm_graft.symbols.ours import adapter_file, adapter_needs, modules_named
from vllm_graft.symbols.undefined import first_read, unbound_reads

_IMPORT = re.compile(rb"^.*\bimport\b(?:\s*\((?:[^)#]|#.*)*\)|(?:.*\\\r?\n)*.*)", re.MULTILINE)


@dataclass(frozen=True)
class Edit:
    """A module as a change found it and left it. With `extends`, `after` runs the stock module."""

    path: str
    before: bytes
    after: bytes
    extends: bool = False


@dataclass(frozen=True)
class Gap:
    """`symbol` is missing. `file` wants it: a module of the kit, an adapter or the runtime."""

    symbol: str
    file: str
    line: int
    message: str

    def __str__(self) -> str:
        place = f"{self.file}, line {self.line}: " if self.file else ""
        return place + self.message


def change_needs(edits: Iterable[Edit], depends: Iterable[str]) -> list[Need]:
    """What the change adds to the needs of stock code, with those of the adapters it reaches."""
    needs = [Need(Symbol(name), "depends on") for name in depends]
    reached: list[str] = []
    for edit in filter(_may_take_more, edits):
        known = set() if edit.extends else set(needs_of(edit.before, edit.path))
        needs += (need for need in needs_of(edit.after, edit.path) if need not in known)
        reached += modules_named(edit.after, edit.path)
    return needs + adapter_needs(reached)


def unmet(needs: Iterable[Need], index: Index, release: str) -> list[Gap]:
    gaps = (gap for need in needs for gap in _gaps(need, index, release))
    return list({(gap.symbol, gap.file): gap for gap in gaps}.values())


def undefined(edit: Edit, index: Index) -> Iterator[Gap]:
    """The names that the edit newly leaves undefined, unless a later change defines them."""
    reads = unbound_reads(edit.after)
    home = module_name(edit.path)
    # A star import may supply a name, too.
    names = {name for _, name in reads if not (home and index.find(Symbol(f"{home}:{name}")))}
    for (scope, name), start in reads.items():
        if name in names and (scope, name) not in unbound_reads(edit.before):
            where = f" in {scope.removeprefix('.')}" if scope else ""
            line = first_read(edit.after, name, start)
            yield Gap(name, edit.path, line, f"the change leaves {name} undefined{where}")


def _may_take_more(edit: Edit) -> bool:
    """Most diffs leave every import as it is, and then neither version need be parsed."""
    is_ours = edit.extends or b"_graft" in edit.after
    return is_ours or _IMPORT.findall(edit.after) != _IMPORT.findall(edit.before)


def _gaps(need: Need, index: Index, release: str) -> Iterator[Gap]:
    symbol = need.symbol

    def gap(name: str, message: str) -> Gap:
        return Gap(name, need.path, need.line, message)

    if need.verb == "computes":
        yield gap(symbol.name, f"{symbol.name} cannot be checked: give it literal strings alone")
    elif need.verb == "attaches":
        if not adapter_file(symbol.name):
            yield gap(symbol.name, f"it attaches {symbol.name}, which vllm-graft lacks")
    elif not index.covers(symbol.name.partition(":")[0]):
        if need.is_declared:
            yield gap(symbol.name, f"it {need.verb} {symbol.name}, which is in no known package")
    elif _counts(need, index, release):
        # Only a declaration gets its symbol through the table of other names.
        finders = {"declares": index.find, "depends on": index.find_dotted}
        find = finders.get(need.verb, index.find_exactly)
        lacking = [m for m in symbol.members() if not find(m)] if find(symbol) else [symbol]
        verb = need.verb.removesuffix(" of")
        for name in (missing.name for missing in lacking):
            where = (
                f"vLLM {release}"
                if re.match(r"vllm\b", name)
                else f"that package, beside vLLM {release},"
            )
            yield gap(name, f"it {verb} {name}, which {where} lacks")


def _counts(need: Need, index: Index, release: str) -> bool:
    if need.verb == "reads of":
        # An instance may be of a subclass, and a module may serve names that the kit registers.
        owners = index.find_exactly(Symbol(need.symbol.name.rpartition(".")[0]))
        return any(is_namespace(owner) and owner.node for owner in owners)
    is_replaced = bool(need.unless) and all(map(index.find_exactly, need.unless))
    return need.symbol.is_required_on(release) and not is_replaced
