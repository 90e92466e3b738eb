"""The commands that set the whole model's steps beside stock's."""

import argparse
from typing import Any

from benchmarks import report
from benchmarks.chart import step_chart
from benchmarks.decode import measure_decode
from benchmarks.single_kernels import MOST_TOKENS, measure_kernels
from scripts.harness.engine import run_job

SWEEP = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 160, 256)
_LARGEST = {"fp8": (256, 64), "bf16": (64, 16)}  # That fit in 80 GB: short context, and long.
_SHORT, _LONG = 16, 8192
_TOLERANCE = 1.02


def decode(options: argparse.Namespace) -> dict[str, Any]:
    run = {name: getattr(options, name) for name in ("context", "routing", "batches")}
    return _compare_steps(options, [run], options.prefills)


def _sweep_runs(weights: str) -> list[dict[str, Any]]:
    most, most_long = _LARGEST[weights]
    return [
        {"context": context, "routing": routing, "batches": [n for n in batches if n <= limit]}
        for context, routing, batches, limit in (
            (_SHORT, "skewed", [2**power for power in range(9)], most),
            (_LONG, "uniform", [2**power for power in range(8)], most_long),
            (_SHORT, "uniform", SWEEP, most),
        )
    ]


def sweep(options: argparse.Namespace) -> dict[str, Any]:
    result = _compare_steps(options, _sweep_runs(options.weights), options.prefills or [_LONG])
    slower = report.slower_steps(result["stock"]["runs"], result["ours"]["runs"], _TOLERANCE)
    print(f"Over {_TOLERANCE - 1:.0%} slower than stock: {'; '.join(slower) or 'nothing'}")
    return result


def _compare_kernels(is_fp8: bool, runs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    batches = sorted({n for run in runs for n in run["batches"] if n <= MOST_TOKENS})
    if not batches:
        raise SystemExit(f"error: --kernels needs a batch of at most {MOST_TOKENS}")
    rows = run_job(measure_kernels, "ours", None, is_fp8=is_fp8, batches=batches)
    print(report.kernel_table(rows), flush=True)
    return rows


def _compare_steps(
    options: argparse.Namespace, runs: list[dict[str, Any]], prefills: list[int]
) -> dict[str, Any]:
    traces = options.traces or runs[-1]["batches"][:1]
    job = {"is_fp8": options.weights == "fp8", "runs": runs, "drafts": options.drafts}
    job |= {"prefills": prefills}
    kernels = {"kernels": _compare_kernels(job["is_fp8"], runs)} if options.kernels else {}
    stocks = {"traces": options.traces, "is_best_stock": options.best_stock}
    stock = run_job(measure_decode, "stock", options.stock_site, **stocks, **job)
    ours = run_job(measure_decode, "ours", None, traces=traces, **job) | kernels
    print(report.run_tables(stock["runs"], ours["runs"]))
    print(f"GPU memory: stock {stock['memory_mib']:.0f} MiB, ours {ours['memory_mib']:.0f} MiB\n")
    for side, result in (("Stock", stock), ("Ours", ours)):
        result["step_ms"] = result["runs"][-1]["step_ms"]
        for batch, trace in result["traces"].items():
            print(f"{side}, a step at batch {batch}\n{report.trace_table(trace)}")
    if options.chart:
        title = (
            f"One decode step: Qwen3.6-35B-A3B's shape, {options.weights.upper()}, {report.card()}"
        )
        shown = {n: time for n, time in ours["step_ms"].items() if int(n) in options.batches}
        options.chart.write_text(step_chart(title, stock["step_ms"], shown))
    return {"stock": stock, "ours": ours | {"trace": ours["traces"][str(traces[0])]}}
