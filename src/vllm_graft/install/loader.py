"""Adds `vllm._graft` to a tree, and the call that runs it when vLLM is imported."""

from __future__ import annotations

import ast
import codecs

from vllm_graft.errors import refusal
from vllm_graft.install.state import REINSTALL
from vllm_graft.install.tree import File, Overlay, Tree
from vllm_graft.kit.reader import PACKAGE_DIR
from vllm_graft.runtime.layout import KEPT_SUFFIX, NEIGHBOUR_LOADER, RUNTIME_DIR, STATE_FILE

HOOKED_FILE = "vllm/__init__.py"

_HOOK = b'__import__("vllm._graft.startup", fromlist=["start"]).start()  # added by graft apply\n'


def lay_loader(tree: Overlay) -> None:
    for source in sorted((PACKAGE_DIR / "runtime").glob("*.py")):
        tree.changed[f"{RUNTIME_DIR}/{source.name}"] = File(source.read_bytes())
    for top in {path.partition("/")[0] for path in tree.changed if path.endswith(KEPT_SUFFIX)}:
        if top != "vllm":
            tree.changed[f"{top}/{NEIGHBOUR_LOADER}"] = tree.changed[f"{RUNTIME_DIR}/extension.py"]
    package = tree.read(HOOKED_FILE)
    if package is None:
        hint = "remove that change, then run `graft apply`"
        raise refusal("the kit deletes this file", hint, file=HOOKED_FILE)
    try:
        tree.changed[HOOKED_FILE] = File(_with_hook(package.data), package.mode)
    except (SyntaxError, ValueError):
        raise refusal("this file does not compile", REINSTALL, file=HOOKED_FILE) from None


def is_hooked(tree: Tree) -> bool:
    package = tree.read(HOOKED_FILE)
    return package is not None and _HOOK in package.data


def require_unhooked(stock: Tree) -> None:
    """Refuse a tree that was patched and has lost its state: stock cannot be told from kit."""
    if is_hooked(stock):
        raise refusal(f"this install was patched, but {STATE_FILE} is gone", REINSTALL)


def without_hook(source: bytes) -> bytes:
    return source.replace(_HOOK, b"")


def _with_hook(source: bytes) -> bytes:
    """Put the hook ahead of everything but the docstring and `__future__` imports."""
    mark = codecs.BOM_UTF8 if source.startswith(codecs.BOM_UTF8) else b""
    lines = without_hook(source.removeprefix(mark)).splitlines(keepends=True)
    module = ast.parse(b"".join(lines))
    statements = module.body[ast.get_docstring(module) is not None :]
    first = next((s for s in statements if getattr(s, "module", None) != "__future__"), None)
    if first is None:
        position = len(lines)
    else:
        position = min(node.lineno for node in (first, *getattr(first, "decorator_list", ()))) - 1
    head = b"".join(lines[:position])
    separator = b"\n" if head and not head.endswith(b"\n") else b""
    return mark + head + separator + _HOOK + b"".join(lines[position:])
