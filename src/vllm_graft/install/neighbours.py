"""Tells the paths of the packages beside vLLM from those that leave `vllm/` implied."""

from __future__ import annotations

from dataclasses import replace

from vllm_graft.install.tree import Overlay, Tree, is_folder
from vllm_graft.kit import Kit, Override

# In a diff these are a repository's, though some wheels install folders of these names.
NOT_SHIPPED = ("tests", "docs", "examples", "benchmarks", "tools", "docker")


def is_neighbour(tree: Tree, top: str) -> bool:
    """Whether a folder at the top of the tree is another distribution's package."""
    if not top.isidentifier() or top in ("vllm", "vllm_graft", *NOT_SHIPPED):
        return False
    stock = tree.stock if isinstance(tree, Overlay) else tree
    return stock.read(f"{top}/__init__.py") is not None or is_folder(stock, top)


def means_neighbour(tree: Tree, path: str) -> bool:
    """Whether a path that may leave `vllm/` implied does not: vLLM has a `ray/` of its own."""
    top, _, below = path.partition("/")
    if not (below and is_neighbour(tree, top)):
        return False
    return not is_folder(tree, f"vllm/{top}") or bool(
        tree.read(path) and not tree.read(f"vllm/{path}")
    )


def doubts(tree: Tree, path: str) -> list[str]:
    """The note for a path that was read as vLLM's `path`, and could have been a neighbour's."""
    written = path.removeprefix("vllm/")
    top, _, below = written.partition("/")
    if below and is_neighbour(tree, top) and (tree.read(written) or not tree.read(path)):
        return [
            f"{written} is read as {path}; for the package {top}, write site-packages/{written}"
        ]
    return []


def placed(kit: Kit, tree: Tree) -> Kit:
    """The kit with each override that names a neighbour's file aimed at it, and not into vLLM."""

    def place(override: Override) -> Override:
        written = override.target.removeprefix("vllm/")
        is_theirs = override.is_loose and means_neighbour(tree, written)
        return replace(override, target=written) if is_theirs else override

    return replace(kit, overrides=tuple(map(place, kit.overrides)))
