"""Lays one override over a tree in memory, if its stock file is the pinned one."""

from __future__ import annotations

import re

from vllm_graft.errors import refusal
from vllm_graft.install.targets import missing_target, require_patchable
from vllm_graft.install.tree import File, Overlay, Tree
from vllm_graft.kit import Override
from vllm_graft.kit.lock import LOCK_FILE, Pins
from vllm_graft.runtime.layout import kept_path

_RUNS_STOCK = re.compile(
    rb"^[ \t]*(from[ \t]+\S*_graft\b.*\brun_stock\b|[\w.]*\brun_stock\()", re.MULTILINE
)


def extends_stock(override: Override) -> bool:
    """Whether an override runs the stock module, as opposed to being a whole file."""
    return override.target.endswith(".py") and _RUNS_STOCK.search(override.content) is not None


def replaced_file(stock: Tree, override: Override, pins: Pins) -> File | None:
    """The stock file that an override replaces, or None if it adds a new one."""
    require_patchable(override.target)
    file = stock.read(override.target)
    # A pin shows that the override was written to replace something.
    pinned = any(
        path == override.target and override.release in (None, pinned_release)
        for pinned_release, path in pins
    )
    if file is None and (pinned or extends_stock(override)):
        raise missing_target(stock, override.target)
    return file


def lay_override(tree: Overlay, override: Override, release: str, pins: Pins) -> None:
    path = override.target
    stock = replaced_file(tree, override, pins)
    if stock is None:
        tree.changed[path] = File(override.content)
        return
    pin = pins.get((release, path))
    if pin is None:
        fault = f"{LOCK_FILE} has no pin for this file on vLLM {release}"
        raise refusal(fault, "check that the override suits it, then run `graft pin`", file=path)
    if pin != stock.sha256:
        raise refusal(
            f"the stock file has changed since it was pinned ({pin[:12]}, now {stock.sha256[:12]})",
            "bring the override up to date with it, then run `graft pin`",
            file=path,
        )
    tree.changed[path] = File(override.content, stock.mode)
    if extends_stock(override):
        tree.changed[kept_path(path)] = File(stock.data, stock.mode)
