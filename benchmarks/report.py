"""The benchmarks' results as Markdown tables."""

import collections
import re
from collections.abc import Iterable, Sequence
from typing import Any


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(len(row[column]) for row in cells) for column in range(len(header))]
    cells.insert(1, ["-" * width for width in widths])
    lines = (" | ".join(map(str.ljust, row, widths)) for row in cells)
    return "".join(f"| {line} |\n" for line in lines)


def formatted_table(columns: dict[str, str], rows: Iterable[dict[str, Any]]) -> str:
    """`columns` maps each heading to a format of a row's fields."""
    return table(list(columns), ([cell.format(**row) for cell in columns.values()] for row in rows))


def card() -> str:
    import torch

    return torch.cuda.get_device_name()


def _ratio_table(size: str, stock: dict[str, float], ours: dict[str, float]) -> str:
    return table(
        [size, "Stock, ms", "Ours, ms", "Ratio"],
        ([n, f"{stock[n]:.2f}", f"{ours[n]:.2f}", f"{stock[n] / ours[n]:.3f}x"] for n in ours),
    )


def _run_name(run: dict[str, Any]) -> str:
    return f"context {run['context']}, {run['routing']} routing"


def run_tables(stock_runs: list[dict[str, Any]], our_runs: list[dict[str, Any]]) -> str:
    tables = {}
    for stock, ours in zip(stock_runs, our_runs, strict=True):
        steps = _ratio_table("Batch", stock["step_ms"], ours["step_ms"])
        tables[f"A decode step: {_run_name(ours)}"] = steps
        if ours["prefill_ms"]:
            prefills = _ratio_table("Tokens", stock["prefill_ms"], ours["prefill_ms"])
            tables[f"Prefill: {ours['routing']} routing"] = prefills
    return "\n".join(f"{title}\n{text}" for title, text in tables.items())


def slower_steps(
    stock_runs: list[dict[str, Any]], our_runs: list[dict[str, Any]], tolerance: float
) -> list[str]:
    return [
        f"batch {batch}, {_run_name(ours)}"
        for stock, ours in zip(stock_runs, our_runs, strict=True)
        for batch, time in ours["step_ms"].items()
        if time > tolerance * stock["step_ms"][batch]
    ]


def serving_table(stock: dict[str, Any], ours: dict[str, Any]) -> str:
    return table(
        ["In flight", "Side", "Tokens/s", "Median ms a token", "Median ms to the first"],
        (
            [batch, side, *(f"{figure:.2f}" for figure in runs[batch].values())]
            for batch in ours
            for side, runs in (("stock", stock), ("ours", ours))
        ),
    )


def kernel_table(rows: list[dict[str, Any]]) -> str:
    columns = {"Stock's error": "{stock_error:.1e}", "Our error": "{ours_error:.1e}"}
    if "ours_us" in rows[0]:
        columns |= {"Stock, us": "{stock_us:.1f}", "Ours, us": "{ours_us:.1f}"}
        columns["Ours, TB/s"] = "{rate:.2f}"
        rows = [row | {"rate": row["bytes"] / row["ours_us"] / 1e6} for row in rows]
    return formatted_table({"Kernel": "{kernel}", "Tokens": "{tokens}"} | columns, rows)


def kernel_name(signature: str) -> str:
    return re.sub(r"^void |\(anonymous namespace\)::|[<(].*", "", signature)[-60:]


def trace_table(trace: list[tuple[str, float, float]], most: int = 16) -> str:
    """Kernels overlap, so each is charged the time from the previous kernel's end to its own."""
    launches: collections.Counter[str] = collections.Counter()
    charged: dict[str, float] = collections.defaultdict(float)
    previous_end = 0.0
    for full_name, _, end in trace:
        name = kernel_name(full_name)
        launches[name] += 1
        charged[name] += end - previous_end
        previous_end = end
    largest = sorted(charged, key=charged.__getitem__, reverse=True)[:most]
    rows = [[name, launches[name], f"{charged[name]:.0f}"] for name in largest]
    return table(["Kernel", "Launches", "us"], [*rows, ["all", len(trace), f"{previous_end:.0f}"]])
