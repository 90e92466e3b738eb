"""Checks that Python could use a file that a kit produces."""

from __future__ import annotations

import json
import warnings
from functools import lru_cache

from vllm_graft.errors import refusal
from vllm_graft.install.tree import File, Overlay, is_folder

_MOVE_IT = "move the change to the module that Python imports, then run `graft apply`"


def check_result(tree: Overlay, path: str) -> None:
    """Refuse a changed file that does not compile, or that Python would never import."""
    file, stock = tree.read(path), tree.base.read(path)
    if file is None:
        return
    if stock is None:
        _require_room(tree, path)
    if path.endswith(".py") and not path.endswith("/__init__.py"):
        _require_importable(tree, path)
    fault = _syntax_fault(file, path)
    # If stock fails too, the Python that runs graft is older than the one that runs vLLM.
    if fault and not (stock and _syntax_fault(stock, path)):
        hint = "correct the change, then run `graft apply --dry-run`"
        raise refusal(f"the result does not compile: {fault}", hint, file=path)


def compiles(file: File, path: str) -> bool:
    return _syntax_fault(file, path) is None


def _require_room(tree: Overlay, path: str) -> None:
    """Refuse a new file that is in the way of what is there."""
    if is_folder(tree.base, path):
        raise refusal("this is a folder, not a file", _MOVE_IT, file=path)
    folder = path
    while folder := folder.rpartition("/")[0]:
        if tree.read(folder) or tree.base.read(folder):
            raise refusal(f"{folder} is a file, not a folder", _MOVE_IT, file=path)
    if path.endswith("/__init__.py"):
        module = path.removesuffix("/__init__.py") + ".py"
        if tree.read(module):
            raise refusal(f"this new package would hide the module {module}", _MOVE_IT, file=path)
    elif path.endswith(".py"):
        stem, folder = path.removesuffix(".py"), path.rpartition("/")[0]
        is_namespace = not tree.read(f"{stem}/__init__.py")
        if is_namespace and any(p.endswith(".py") for p in tree.paths(stem)):
            raise refusal(f"this new module would hide the folder {stem}", _MOVE_IT, file=path)
        if tree.read(f"{folder}.py") and not tree.read(f"{folder}/__init__.py"):
            raise refusal(
                f"Python would import {folder}.py, never this folder", _MOVE_IT, file=path
            )


def _require_importable(tree: Overlay, path: str) -> None:
    stem = path.removesuffix(".py")
    for winner in (f"{stem}/__init__.py", f"{stem}.abi3.so", f"{stem}.so"):
        if tree.read(winner):
            raise refusal(f"Python would import {winner}, never this file", _MOVE_IT, file=path)


@lru_cache(maxsize=256)
def _syntax_fault(file: File, path: str) -> str | None:
    try:
        if path.endswith(".json"):
            json.loads(file.data)
        elif path.endswith(".py"):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                compile(file.data, path, "exec", dont_inherit=True)
    except SyntaxError as error:
        return f"line {error.lineno}: {error.msg}" if error.lineno else error.msg
    except ValueError as error:
        return str(error)
    except (RecursionError, MemoryError):
        return "it is nested too deeply"
    return None
