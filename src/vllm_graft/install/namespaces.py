"""Finds the names over which two extending overrides of one module would trip.

Both run in the module's namespace. If each saves a method as `_stock` and calls that from its own
wrapper, the second `_stock` replaces the first, and the first wrapper calls itself for ever.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from contextlib import suppress

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def clashing_names(stock: bytes, lower: bytes, upper: bytes) -> list[str]:
    """The names that both overrides bind, where one would get the other's value unawares.

    A name of the stock module, or one that the upper override reads first, is replaced on purpose.
    """
    with suppress(SyntaxError, ValueError, RecursionError):  # Reported when the result is checked.
        below, above = _Names(lower), _Names(upper)
        shared = [
            name
            for name, origin in above.bound.items()
            if name in below.bound
            and not (origin and origin == below.bound[name])
            and name not in above.read_first
            and (name in below.read_later or name in above.bound_before_stock)
        ]
        return sorted(set(shared) - set(_Names(stock).bound)) if shared else []
    return []


class _Names:
    """`bound` gives each global of a module what it imports, or None if it is no import."""

    def __init__(self, source: bytes) -> None:
        self.bound: dict[str, str | None] = {}
        self.bound_before_stock: set[str] = set()
        self.read_first: set[str] = set()
        self.read_later: set[str] = set()
        for statement in ast.parse(source).body:
            nodes = list(self._at_import(statement))
            read = {node.id for node in nodes if _is_read(node) and isinstance(node, ast.Name)}
            self.read_first |= read - set(self.bound)
            if "run_stock" in read or any(getattr(n, "attr", "") == "run_stock" for n in nodes):
                self.bound_before_stock = set(self.bound)
            self.bound.update(_bindings(statement))

    def _at_import(self, node: ast.AST) -> Iterator[ast.AST]:
        """The nodes that run at import. What functions read is noted on the way."""
        if isinstance(node, _FUNCTIONS):
            inner = list(ast.walk(node))
            names = [name for name in inner if isinstance(name, ast.Name)]
            own = {name.id for name in names if not _is_read(name)}
            own |= {argument.arg for argument in inner if isinstance(argument, ast.arg)}
            own -= {name for n in inner if isinstance(n, ast.Global) for name in n.names}
            self.read_later |= {name.id for name in names} - own
            return
        yield node
        for child in ast.iter_child_nodes(node):
            yield from self._at_import(child)


def _is_read(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Load)


def _bindings(node: ast.AST) -> Iterator[tuple[str, str | None]]:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        yield node.name, None
    elif isinstance(node, ast.Import):
        for alias in node.names:
            top = alias.name.partition(".")[0]
            yield (alias.asname, alias.name) if alias.asname else (top, top)
    elif isinstance(node, ast.ImportFrom):
        for alias in node.names:
            yield alias.asname or alias.name, f"{'.' * node.level}{node.module}.{alias.name}"
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id, None
    elif not isinstance(node, (ast.Lambda, *_COMPREHENSIONS)):
        for child in ast.iter_child_nodes(node):
            yield from _bindings(child)
