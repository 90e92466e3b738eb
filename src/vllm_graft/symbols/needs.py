"""What one module's source takes from others."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from vllm_graft.runtime.seam import Symbol
from vllm_graft.symbols import syntax
from vllm_graft.symbols.syntax import dotted, text_of

ADAPTERS = "vllm_graft.adapters"

_CAUGHT = re.compile(r"\b(ImportError|ModuleNotFoundError|(Base)?Exception)\b")
_ASKS_THE_RELEASE = re.compile(r"version|hasattr|find_spec|TYPE_CHECKING", re.IGNORECASE)


@dataclass(frozen=True)
class Need:
    """`verb` says how the source takes the symbol, and `path` and `line` where.

    One with `unless` is a fallback, which counts only if one of those imports fails.
    """

    symbol: Symbol
    verb: str
    path: str = field(default="", compare=False)
    line: int = field(default=0, compare=False)
    unless: tuple[Symbol, ...] = ()

    @property
    def is_declared(self) -> bool:
        return self.verb in ("declares", "depends on")


@functools.lru_cache(maxsize=512)
def needs_of(source: bytes, path: str) -> tuple[Need, ...]:
    """Imports of any package, declarations, and the adapters that it attaches."""
    if (module := syntax.parse(source)) is None:
        return ()
    needs = list(_imports(module.body, path, ()))
    may_declare = b"Symbol(" in source and _imports_the_seam(module, path)
    if may_declare or (b"_graft" in source and b"attach" in source):
        for call in (node for node in ast.walk(module) if isinstance(node, ast.Call)):
            function = dotted(call.func).rpartition(".")[2]
            if function == "Symbol" and may_declare:
                needs.append(_declaration(call, path))
            elif function == "attach" and len(call.args) == 2 and text_of(call.args[0]):
                adapter = Symbol(f"{ADAPTERS}.{text_of(call.args[0])}")
                needs.append(Need(adapter, "attaches", path, call.lineno))
    return tuple(needs)


def _imports_the_seam(module: ast.Module, path: str) -> bool:
    """Other packages have a `Symbol` too."""
    for statement in syntax.statements(module.body, deep=True):
        if isinstance(statement, ast.Import | ast.ImportFrom):
            origin = (
                syntax.imported_module(statement, path)
                if isinstance(statement, ast.ImportFrom)
                else ""
            )
            names = (f"{origin}.{alias.name}" for alias in statement.names)
            if any(
                "_graft." in name and name.endswith((".Symbol", ".seam", ".graft"))
                for name in names
            ):
                return True
    return False


def _declaration(call: ast.Call, path: str) -> Need:
    try:
        words = [ast.literal_eval(argument) for argument in call.args]
        keywords = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
        if all(isinstance(word, str) for word in (*words, *keywords.values())):
            return Need(Symbol(*words, **keywords), "declares", path, call.lineno)
    except (ValueError, TypeError):
        pass
    return Need(Symbol(ast.unparse(call)), "computes", path, call.lineno)


def _imports(body: list[ast.stmt], path: str, unless: tuple[Symbol, ...]) -> Iterator[Need]:
    """Those that must succeed. Source that asks what the release has is taken at its word."""
    for statement in body:
        blocks = syntax.blocks(statement)
        if isinstance(statement, ast.Import):
            for alias in statement.names:
                yield Need(Symbol(alias.name), "imports", path, statement.lineno, unless)
        elif isinstance(statement, ast.ImportFrom):
            module = syntax.imported_module(statement, path)
            for alias in statement.names:
                name = module if alias.name == "*" else f"{module}:{alias.name}"
                yield Need(Symbol(name), "imports", path, alias.lineno, unless)
        elif isinstance(statement, ast.If) and _asks_the_release(statement):
            blocks = [statement.orelse] if syntax.is_for_type_checkers(statement) else []
        elif isinstance(statement, ast.With):
            contexts = " ".join(ast.unparse(item) for item in statement.items)
            blocks = [] if "suppress(" in contexts and _CAUGHT.search(contexts) else blocks
        elif isinstance(statement, ast.Try) and any(map(_survives, statement.handlers)):
            if tried := tuple(need.symbol for need in _imports(statement.body, path, ())):
                for handler in statement.handlers:
                    yield from _imports(handler.body, path, tried)
            blocks = [statement.finalbody]
        for block in blocks:
            yield from _imports(block, path, unless)


def _asks_the_release(statement: ast.If) -> bool:
    names = (dotted(node) for node in ast.walk(statement.test))
    return any(map(_ASKS_THE_RELEASE.search, names))


def _survives(handler: ast.ExceptHandler) -> bool:
    """Whether the program goes on after a failed import."""
    catches = handler.type is None or _CAUGHT.search(ast.unparse(handler.type)) is not None
    return catches and not isinstance(handler.body[-1], ast.Raise)
