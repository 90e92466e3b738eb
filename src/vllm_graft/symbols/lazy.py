"""The names that a module's `__getattr__` serves, as far as its source says."""

from __future__ import annotations

import ast
import functools

from vllm_graft.symbols.syntax import module_bindings, text_of


@functools.lru_cache(maxsize=64)
def lazy_names(module: ast.Module) -> dict[str, ast.expr] | None:
    """Each name, with its entry in a table or else its own literal. None if it may serve any."""
    bound = module_bindings(module)
    names: dict[str, ast.expr] = {}
    for function in bound["__getattr__"]:
        for node in ast.walk(function):
            if isinstance(node, ast.Attribute) and node.attr in ("startswith", "endswith"):
                return None
            tables: list[ast.expr | None] = []
            if isinstance(node, ast.Compare):
                tables += node.comparators
            elif isinstance(node, ast.Name):
                values = (getattr(statement, "value", None) for statement in bound.get(node.id, ()))
                tables += (value for value in values if not isinstance(value, ast.Constant))
            for table in tables:
                if (entries := _entries(table)) is None:
                    return None
                names = entries | names
    return names or None


def _entries(table: ast.expr | None) -> dict[str, ast.expr] | None:
    if isinstance(table, ast.Dict):
        keys, values = table.keys, table.values
    elif isinstance(table, ast.List | ast.Tuple | ast.Set):
        keys, values = [*table.elts], table.elts
    elif isinstance(table, ast.DictComp | ast.ListComp | ast.SetComp | ast.BinOp):
        return None
    else:
        return {text_of(table): table} if table and text_of(table) else {}
    return dict(zip(map(text_of, keys), values, strict=True)) if all(map(text_of, keys)) else None
