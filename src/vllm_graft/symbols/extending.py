"""What an extending override takes from the stock module that it has run."""

from __future__ import annotations

import ast
import builtins
from collections.abc import Iterator

from vllm_graft.runtime.layout import module_name
from vllm_graft.runtime.seam import Symbol
from vllm_graft.symbols import syntax
from vllm_graft.symbols.needs import Need
from vllm_graft.symbols.undefined import first_read, unbound_reads


def stock_needs(source: bytes, path: str) -> Iterator[Need]:
    """Its free names, `globals()["X"]`, and the attributes that it always reads of either."""
    module, home = syntax.parse(source), module_name(path)
    if module is None or home is None:
        return
    own = syntax.module_bindings(module)
    free = {name: line for (_, name), line in unbound_reads(source).items() if name not in own}
    # A star import may supply any name.
    free = {} if "*" in own else free | _read_before_bound(module)
    for name, line in free.items():
        yield Need(Symbol(f"{home}:{name}"), "reads", path, first_read(source, name, line))
    written: set[str] = set()
    for node in _always_run(module):
        if name := syntax.global_read(node):
            if name not in own or own[name][0].lineno >= getattr(node, "lineno", 0):
                yield Need(Symbol(f"{home}:{name}"), "reads", path, getattr(node, "lineno", 0))
        elif isinstance(node, ast.Attribute) and not node.attr.startswith("__"):
            owner = syntax.global_read(node.value) or syntax.dotted(node.value)
            name = f"{owner}.{node.attr}"
            if isinstance(node.ctx, ast.Store):
                written.add(name)
            elif (owner in free or syntax.global_read(node.value)) and name not in written:
                yield Need(Symbol(f"{home}:{name}"), "reads of", path, node.lineno)


def _read_before_bound(module: ast.Module) -> dict[str, int]:
    """As in `_stock = step`, ahead of the override's own `def step`."""
    own, found = syntax.module_bindings(module), {}
    for statement in module.body:
        is_simple = isinstance(statement, ast.Assign | ast.Expr)
        for node in _always_run(statement) if is_simple else ():
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in own:
                first = own[node.id][0]
                if first.lineno >= statement.lineno and not isinstance(first, ast.Global):
                    found[node.id] = node.lineno
    inner = (node for node in ast.walk(module) if isinstance(node, ast.comprehension | ast.Lambda))
    parts = (part for node in inner for part in ast.walk(node))
    later = {part.id for part in parts if isinstance(part, ast.Name)}
    return {name: line for name, line in found.items() if name not in {*later, *dir(builtins)}}


def _always_run(node: ast.AST) -> Iterator[ast.AST]:
    """In the order in which they run, without what lies behind a condition or a `try`."""
    yield node
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.If | ast.IfExp | ast.BoolOp):
        children = children[:1]
    elif isinstance(node, ast.Assign):
        children.reverse()
    for child in [] if isinstance(node, ast.Try) else children:
        yield from _always_run(child)
