"""What our own package takes from vLLM: its runtime, and the adapters that a kit reaches."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from vllm_graft.kit.reader import PACKAGE_DIR
from vllm_graft.runtime.layout import RUNTIME_DIR
from vllm_graft.symbols import syntax
from vllm_graft.symbols.needs import ADAPTERS, Need, needs_of


def runtime_needs() -> list[Need]:
    return [
        replace(need, path=f"vllm_graft/runtime/{file.name}")
        for file in sorted((PACKAGE_DIR / "runtime").glob("*.py"))
        if file.name != "seam.py"
        for need in needs_of(file.read_bytes(), f"{RUNTIME_DIR}/{file.name}")
    ]


def adapter_needs(modules: Iterable[str]) -> list[Need]:
    """Those of the adapters among these modules, and of the adapters that they import in turn."""
    waiting, seen, needs = list(modules), set(), list[Need]()
    while waiting:
        module = waiting.pop(0)
        if module not in seen and (file := adapter_file(module)):
            seen.add(module)
            source, path = file.read_bytes(), file.relative_to(PACKAGE_DIR.parent).as_posix()
            needs += needs_of(source, path)
            waiting += (module.rpartition(".")[0], *modules_named(source, path))
    return needs


def adapter_file(module: str) -> Path | None:
    parts = module.split(".")
    if not f"{module}.".startswith(f"{ADAPTERS}.") or not all(map(str.isidentifier, parts)):
        return None
    stem = PACKAGE_DIR.joinpath(*parts[1:])
    return next(filter(Path.is_file, (stem / "__init__.py", stem.with_suffix(".py"))), None)


def modules_named(source: bytes, path: str) -> Iterator[str]:
    """Every module that the source may attach or import, on whatever condition."""
    yield from (need.symbol.name for need in needs_of(source, path) if need.verb == "attaches")
    module = syntax.parse(source) if b"vllm_graft" in source or "vllm_graft/" in path else None
    for statement in syntax.statements(module.body if module else (), deep=True):
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            origin = syntax.imported_module(statement, path)
            yield from (origin, *(f"{origin}.{alias.name}" for alias in statement.names))
