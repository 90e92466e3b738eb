"""Checks that Python could use a file that a kit produces."""

from __future__ import annotations

import warnings
from pathlib import PurePosixPath

from vllm_graft.errors import refusal
from vllm_graft.install.tree import File, Overlay


def check_result(tree: Overlay, path: str) -> None:
    """Refuse a changed file that does not compile, or that Python would never import."""
    file, stock = tree.read(path), tree.base.read(path)
    if file is None:
        return
    if stock is None:
        _require_reachable(tree, path)
    if not path.endswith(".py"):
        return
    fault = _syntax_fault(file, path)
    # If stock fails too, the Python that runs graft is older than the one that runs vLLM.
    if fault and not (stock and _syntax_fault(stock, path)):
        hint = "correct the change, then run `graft apply --dry-run`"
        raise refusal(f"the result does not compile: {fault}", hint, file=path)


def _require_reachable(tree: Overlay, path: str) -> None:
    hint = "move the change to the module that Python imports, then run `graft apply`"
    if any(tree.base.paths(path)):
        raise refusal("this is a folder, not a file", hint, file=path)
    for folder in map(str, PurePosixPath(path).parents[:-1]):
        if tree.read(folder):
            raise refusal(f"{folder} is a file, not a folder", hint, file=path)
    if path.endswith("/__init__.py"):
        module = path.removesuffix("/__init__.py") + ".py"
        if tree.read(module):
            raise refusal(f"this new package would hide the module {module}", hint, file=path)
    elif path.endswith(".py"):
        stem = path.removesuffix(".py")
        for winner in (f"{stem}/__init__.py", f"{stem}.abi3.so", f"{stem}.so"):
            if tree.read(winner):
                raise refusal(f"Python would import {winner}, never this file", hint, file=path)
        folder = str(PurePosixPath(path).parent)
        if tree.read(f"{folder}.py") and not tree.read(f"{folder}/__init__.py"):
            raise refusal(f"Python would import {folder}.py, never this folder", hint, file=path)


def _syntax_fault(file: File, path: str) -> str | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compile(file.data, path, "exec", dont_inherit=True)
    except SyntaxError as error:
        return f"line {error.lineno}: {error.msg}"
    except (ValueError, RecursionError) as error:
        return str(error)
    return None
