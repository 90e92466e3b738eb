"""The declared symbols whose source differs between two releases, each with its own diff."""

from __future__ import annotations

import difflib
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass

from vllm_graft.runtime.seam import Symbol
from vllm_graft.symbols.index import Index, Place

Declared = tuple[Symbol, str]
"""A symbol, and the adapter, module of the runtime or change that declares it."""


@dataclass(frozen=True)
class Changed:
    symbol: str
    used_by: tuple[str, ...]
    diff: str


def changed_symbols(declared: Iterable[Declared], old: Index, new: Index) -> list[Changed]:
    """Of a symbol that lists its members, only those are compared."""
    users: dict[str, dict[str, None]] = {}
    for symbol, user in declared:
        for part in symbol.members() or [symbol]:
            users.setdefault(part.name, {})[user] = None
    found = []
    for name in sorted(users):
        before, after = (i.find(Symbol(name)) or i.find_dotted(Symbol(name)) for i in (old, new))
        if before and after and (was := _lines(before)) != (now := _lines(after)):
            paths = (f"a/{before[0].path}", f"b/{after[0].path}")
            diff = "".join(
                f"{line}\n" for line in difflib.unified_diff(was, now, *paths, lineterm="")
            )
            found.append(Changed(name, tuple(users[name]), diff))
    return found


def _lines(places: list[Place]) -> list[str]:
    lines: list[str] = []
    for place in places:
        source = place.source.splitlines()
        if node := place.node:
            first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            source = source[first - 1 : node.end_lineno]
        lines += textwrap.dedent(b"\n".join(source).decode(errors="replace")).splitlines()
    return lines
