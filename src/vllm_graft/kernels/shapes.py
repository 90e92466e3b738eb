"""What has been timed for single shapes: the batches that ours win, and their launch settings.

`python -m benchmarks tune --models`, `routed` and `wide` write a table for each card. For each
batch of a shape it holds the settings that differ from `Settings()`, or null where stock's kernel
is to run. The H100's timing stands in where a card has none. A shape that is in neither table is
ours, with the card's common settings.
"""

import functools
import itertools
import json
from pathlib import Path

import torch

from vllm_graft.kernels.settings import TABLES, Settings, card_name

Batches = dict[int, Settings | None]


def table_path(folder: Path, device: torch.device) -> Path:
    return folder / f"{card_name(device)}-shapes.json"


def name_of(kind: str, is_fp8: bool, *sizes: int) -> str:
    return f"{'fp8' if is_fp8 else 'bf16'} {kind}, {' x '.join(map(str, sizes))}"


def is_timed(device: torch.device, name: str) -> bool:
    return name in _table(device)


def settings_of(device: torch.device, name: str, tokens: int) -> Settings | None:
    """Those of the nearest timed batch at or above this one."""
    batches = _table(device).get(name)
    return batches[_around(batches, tokens)[1]] if batches else None


def is_ours(device: torch.device, name: str, tokens: int) -> bool:
    """A batch between two timed ones is ours if both are."""
    batches = _table(device).get(name)
    return not batches or all(batches[batch] for batch in _around(batches, tokens))


def settings_if_won(device: torch.device, name: str, tokens: int) -> Settings | None:
    """For a kernel that takes nothing outside the batches at which it was timed."""
    batches = _table(device).get(name)
    if batches and min(batches) <= tokens <= max(batches) and is_ours(device, name, tokens):
        return settings_of(device, name, tokens)
    return None


def spans_won(device: torch.device, name: str) -> list[tuple[int, int]]:
    """The first and the last of each run of timed batches that ours win."""
    batches = _table(device).get(name, {})
    runs = itertools.groupby(batches, lambda batch: batches[batch] is not None)
    return [(run[0], run[-1]) for run in (list(run) for wins, run in runs if wins)]


def describe(device: torch.device, name: str, most_tokens: int | None) -> str | None:
    """Our batches, for the log. None if stock keeps none of those that we support."""
    batches = _table(device).get(name, {})
    if all(batches.values()):
        return None
    runs = []
    for low, high in spans_won(device, name):
        first = 1 if low == min(batches) else low
        last = most_tokens if high == max(batches) else high
        runs.append(f"{first}" + ("" if last == first else f" to {last}" if last else " or more"))
    if not runs:
        return "for no batch: stock's kernel was timed at least as fast"
    return f"for {', '.join(runs)} tokens; stock's kernel keeps the other batches"


def _around(batches: Batches, tokens: int) -> tuple[int, int]:
    below = max((batch for batch in batches if batch <= tokens), default=min(batches))
    return below, min((batch for batch in batches if batch >= tokens), default=max(batches))


@functools.cache
def _table(device: torch.device) -> dict[str, Batches]:
    paths = (TABLES / "h100-shapes.json", table_path(TABLES, device))
    table = {n: rows for p in paths if p.exists() for n, rows in json.loads(p.read_text()).items()}
    return {
        name: {
            int(batch): None if rows[batch] is None else Settings(**rows[batch])
            for batch in sorted(rows, key=int)
        }
        for name, rows in table.items()
    }
