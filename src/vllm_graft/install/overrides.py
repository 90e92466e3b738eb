"""Lays one override over a tree in memory, if its stock file is the pinned one."""

from __future__ import annotations

import re

from vllm_graft.errors import refusal
from vllm_graft.install.lines import split_lines
from vllm_graft.install.moves import holders, missing_target, namesakes
from vllm_graft.install.targets import require_patchable
from vllm_graft.install.tree import File, Overlay, Tree, is_folder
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
        raise missing_target(stock, override.target, split_lines(override.content))
    # Without vllm/ in its path, only a folder of the package shows where a new file belongs.
    folder = override.target.rpartition("/")[0]
    if file is None and override.is_loose and (folder == "vllm" or not is_folder(stock, folder)):
        lines = split_lines(override.content)
        likely = holders(stock, override.target, lines) or namesakes(stock, override.target)
        guess = f"; it may be meant for {' or '.join(likely[:3])}" if likely else ""
        raise refusal(
            f"it is read as an override of {override.target}, which this release lacks{guess}",
            "move it to its path under vllm/ or out of the kit, then run `graft pin`",
        )
    return file


def new_file_notes(stock: Tree, override: Override) -> list[str]:
    """An override at a path that upstream has left would add a module that nothing imports."""
    twins = holders(stock, override.target, split_lines(override.content), within=None)
    return [f"it adds a file much like {twin}: was it meant to replace that?" for twin in twins[:1]]


def lay_override(tree: Overlay, override: Override, release: str, pins: Pins) -> list[str]:
    """Change `tree`, and return notes for the user."""
    path = override.target
    stock = replaced_file(tree, override, pins)
    if stock is None:
        notes = new_file_notes(tree, override)
        tree.changed[path] = File(override.content)
        return notes
    pin = pins.get((release, path))
    if pin is None:
        fault = f"{LOCK_FILE} has no pin for this file on vLLM {release}"
        raise refusal(fault, "check that the override suits it, then run `graft pin`", file=path)
    if pin != stock.sha256 and stock.data != override.content:
        raise refusal(
            f"the stock file has changed since it was pinned ({pin[:12]}, now {stock.sha256[:12]})",
            "bring the override up to date with it, then run `graft pin`",
            file=path,
        )
    tree.changed[path] = File(override.content, stock.mode)
    if extends_stock(override):
        tree.changed[kept_path(path)] = File(stock.data, stock.mode)
    return []
