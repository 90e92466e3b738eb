"""The global names that a module reads and never binds, by Python's own rules of scope."""

from __future__ import annotations

import ast
import builtins
import functools
import symtable
import warnings
from collections.abc import Iterator
from importlib.util import decode_source

from vllm_graft.symbols.syntax import parse

Reads = dict[tuple[str, str], int]
"""By the scope and the name that is read in it, the scope's first line."""


@functools.lru_cache(maxsize=512)
def unbound_reads(source: bytes) -> Reads:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            top = symtable.symtable(decode_source(source), "module", "exec")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return {}
    bound = set(dir(builtins))
    reads: Reads = {}
    for scope, table in _scopes(top, ""):
        for symbol in _symbols(table):
            if table is top or symbol.is_global():
                if symbol.is_assigned() or symbol.is_imported():
                    bound.add(symbol.get_name())
                if symbol.is_referenced():
                    reads.setdefault((scope, symbol.get_name()), table.get_lineno())
    return {key: line for key, line in reads.items() if _is_plain(key[1]) and key[1] not in bound}


def first_read(source: bytes, name: str, from_line: int) -> int:
    module = parse(source)
    nodes = ast.walk(module) if module else ()
    lines = (node.lineno for node in nodes if isinstance(node, ast.Name) and node.id == name)
    return min((line for line in lines if line >= from_line), default=from_line)


def _scopes(table: symtable.SymbolTable, name: str) -> Iterator[tuple[str, symtable.SymbolTable]]:
    yield name, table
    for child in table.get_children():
        yield from _scopes(child, f"{name}.{child.get_name()}")


def _symbols(table: symtable.SymbolTable) -> Iterator[symtable.Symbol]:
    """`get_symbols` searches every inner scope for each name, which is quadratic."""
    for name, flags in vars(table)["_table"].symbols.items():
        yield symtable.Symbol(name, flags)


def _is_plain(name: str) -> bool:
    """Not one that the interpreter supplies."""
    return name.isidentifier() and not (name.startswith("__") and name.endswith("__"))
