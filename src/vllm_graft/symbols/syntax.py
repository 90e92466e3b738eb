"""Parses a module, and lists the names that it or one of its classes binds."""

from __future__ import annotations

import ast
import functools
import gc
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

Function = ast.FunctionDef | ast.AsyncFunctionDef
Bindings = dict[str, list[ast.stmt]]
"""The statements that bind each name. Star imports are under `*`."""

_COMPOUND = tuple(kind for kind in ast.stmt.__subclasses__() if {"body", "cases"} & {*kind._fields})
_REGISTERING = ("register_buffer", "register_parameter", "register_module", "add_module")


@contextmanager
def collector_paused() -> Iterator[None]:
    """Syntax trees hold no cycles, and searching them for some takes as long as parsing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.freeze()
            gc.enable()


@functools.lru_cache(maxsize=512)
def parse(source: bytes) -> ast.Module | None:
    """None for a module that this Python cannot parse."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def blocks(statement: ast.stmt) -> list[list[ast.stmt]]:
    """The lists of statements directly inside one."""
    if not isinstance(statement, _COMPOUND):
        return []
    clauses = (*getattr(statement, "handlers", ()), *getattr(statement, "cases", ()))
    found = [getattr(statement, field, None) for field in ("body", "orelse", "finalbody")]
    return [*filter(None, found), *(clause.body for clause in clauses)]


def statements(body: Iterable[ast.stmt], *, deep: bool = False) -> Iterator[ast.stmt]:
    """Those that run in this scope. `deep` adds inner scopes, and what only type checkers see."""
    for statement in body:
        yield statement
        if not deep and isinstance(statement, Function | ast.ClassDef):
            continue
        if not deep and isinstance(statement, ast.If) and is_for_type_checkers(statement):
            yield from statements(statement.orelse)
            continue
        for block in blocks(statement):
            yield from statements(block, deep=deep)


def is_for_type_checkers(statement: ast.If) -> bool:
    return dotted(statement.test).rpartition(".")[2] == "TYPE_CHECKING"


def bindings(body: Iterable[ast.stmt]) -> Bindings:
    found: Bindings = {}
    for statement in statements(body):
        for name in _bound(statement):
            found.setdefault(name, []).append(statement)
    return found


@functools.lru_cache(maxsize=512)
def module_bindings(module: ast.Module) -> Bindings:
    """With what functions declare `global`, and `Class.name` for what is set from outside."""
    found = bindings(module.body)
    for statement in statements(module.body, deep=True):
        if isinstance(statement, ast.Global):
            for name in statement.names:
                found.setdefault(name, [statement])
        for target in statement.targets if isinstance(statement, ast.Assign) else ():
            if not isinstance(target, ast.Name) and (name := _global_key(target) or dotted(target)):
                found.setdefault(name, [statement])
    return found


@functools.lru_cache(maxsize=512)
def class_bindings(definition: ast.ClassDef) -> Bindings:
    """With the attributes that its methods give an instance."""
    own = bindings(definition.body)
    of_instances: Bindings = {}
    for method in statements(definition.body):
        if isinstance(method, Function):
            for statement in statements(method.body, deep=True):
                for name in _attributes_set(statement):
                    of_instances.setdefault(name, []).append(statement)
    return of_instances | own


def dotted(node: ast.AST | None) -> str:
    """`a.b.c` for an expression of that form, and else nothing."""
    if isinstance(node, ast.Attribute):
        return f"{owner}.{node.attr}" if (owner := dotted(node.value)) else ""
    return node.id if isinstance(node, ast.Name) else ""


def text_of(node: ast.AST | None) -> str:
    """A string literal's value, and else nothing."""
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def global_read(node: ast.AST) -> str:
    """The X of an expression that reads `globals()["X"]`."""
    return _global_key(node) if isinstance(getattr(node, "ctx", None), ast.Load) else ""


def imported_module(statement: ast.ImportFrom, path: str) -> str:
    """The absolute name of the module, for a statement in the file at `path`."""
    package = path.split("/")[: -statement.level] if statement.level else []
    return ".".join(filter(None, (*package, statement.module)))


def bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _global_key(node: ast.AST) -> str:
    if isinstance(node, ast.Subscript) and isinstance(node.value, ast.Call):
        return text_of(node.slice) if dotted(node.value.func) == "globals" else ""
    return ""


def _bound(statement: ast.stmt) -> list[str]:
    if isinstance(statement, Function | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return [bound_name(alias) for alias in statement.names]
    return [target.id for target in _targets(statement) if isinstance(target, ast.Name)]


def _targets(statement: ast.stmt) -> Iterator[ast.expr]:
    found: list[ast.expr | None]
    if isinstance(statement, ast.Assign):
        found = [*statement.targets]
    elif isinstance(statement, ast.With | ast.AsyncWith):
        found = [item.optional_vars for item in statement.items]
    else:
        # `name` is that of a `type` statement.
        found = [getattr(statement, "target", None) or getattr(statement, "name", None)]
    while found:
        target = found.pop()
        if isinstance(target, ast.Tuple | ast.List):
            found += target.elts
        elif isinstance(target, ast.Starred):
            found.append(target.value)
        elif isinstance(target, ast.expr):
            yield target


def _attributes_set(statement: ast.stmt) -> Iterator[str]:
    for target in _targets(statement):
        if isinstance(target, ast.Attribute) and dotted(target.value) in ("self", "cls"):
            yield target.attr
    if isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call):
        owner, _, method = dotted(call.func).rpartition(".")
        if owner == "self" and method in _REGISTERING:
            yield from map(text_of, call.args[:1])
        elif method in ("setattr", "__setattr__") and "self" in map(dotted, call.args[:1]):
            yield from map(text_of, call.args[1:2])
