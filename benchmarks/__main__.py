"""Measures our kernels against stock vLLM on a Hopper GPU, with Qwen3.6-35B-A3B's shape."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from benchmarks import report
from benchmarks.chart import step_chart
from scripts.harness import host

_SWEEP = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 160, 256)
_LARGEST = {"fp8": (256, 128), "bf16": (64, 16)}  # That fit in 80 GB: short context, and long.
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
            (_SHORT, "skewed", (1, 8, 32, 128), most),
            (_LONG, "uniform", [2**power for power in range(8)], most_long),
            (_SHORT, "uniform", _SWEEP, most),
        )
    ]


def sweep(options: argparse.Namespace) -> dict[str, Any]:
    result = _compare_steps(options, _sweep_runs(options.weights), options.prefills or [_LONG])
    slower = report.slower_steps(result["stock"]["runs"], result["ours"]["runs"], _TOLERANCE)
    print(f"Over {_TOLERANCE - 1:.0%} slower than stock: {'; '.join(slower) or 'nothing'}")
    return result


def _compare_steps(
    options: argparse.Namespace, runs: list[dict[str, Any]], prefills: list[int]
) -> dict[str, Any]:
    from benchmarks.decode import measure_decode
    from benchmarks.engine import run_job

    traces = options.traces or runs[-1]["batches"][:1]
    job = {"is_fp8": options.weights == "fp8", "runs": runs, "drafts": options.drafts}
    job |= {"prefills": prefills}
    stock = run_job(measure_decode, "stock", options.stock_site, traces=options.traces, **job)
    ours = run_job(measure_decode, "ours", None, traces=traces, kernels=options.kernels, **job)
    print(report.run_tables(stock["runs"], ours["runs"]))
    print(f"GPU memory: stock {stock['memory_mib']:.0f} MiB, ours {ours['memory_mib']:.0f} MiB\n")
    for side, result in (("Stock", stock), ("Ours", ours)):
        result["step_ms"] = result["runs"][-1]["step_ms"]
        for batch, trace in result["traces"].items():
            print(f"{side}, a step at batch {batch}\n{report.trace_table(trace)}")
    if options.kernels:
        print(report.kernel_table(ours["kernels"]))
    if options.chart:
        title = f"One decode step: Qwen3.6-35B-A3B's shape, {options.weights.upper()}, {_card()}"
        shown = {n: time for n, time in ours["step_ms"].items() if int(n) in options.batches}
        options.chart.write_text(step_chart(title, stock["step_ms"], shown))
    return {"stock": stock, "ours": ours | {"trace": ours["traces"][str(traces[0])]}}


def serve(options: argparse.Namespace) -> dict[str, Any]:
    from benchmarks.engine import run_job
    from benchmarks.serving import measure_serving

    job = {"is_fp8": options.weights == "fp8", "batches": options.batches, "drafts": options.drafts}
    runs = {
        side: run_job(measure_serving, side, options.stock_site, **job)
        for side in ("stock", "ours")
    }
    print(report.serving_table(**runs))
    return runs


def monomoe(options: argparse.Namespace) -> dict[str, Any]:
    from benchmarks.monomoe import measure_monomoe

    try:
        times = measure_monomoe()
    except ImportError as error:
        sys.exit(f"error: FlashInfer's MonoMoE is missing or does not build here: {error}")
    rows = ([tokens, *(f"{time:.1f}" for time in row.values())] for tokens, row in times.items())
    print(report.table(["Tokens", "MonoMoE, us", "Ours with router and shared expert, us"], rows))
    return {"moe": times}


def accuracy(options: argparse.Namespace) -> dict[str, Any]:
    from benchmarks.accuracy import measure_accuracy

    result = measure_accuracy(options.weights == "fp8", options.drafts, options.stock_site)
    errors = ([side, f"{error:.5f}"] for side, error in result["logprob_error"].items())
    print(report.table(["Side", "Mean error of a log-probability"], errors))
    if result["kernels"]:
        print(report.kernel_table(result["kernels"]))
    return result


def tune(options: argparse.Namespace) -> dict[str, Any]:
    from benchmarks.tune import tune

    path = tune(Path(__file__).parent.parent / "src/vllm_graft/kernels/tuned")
    print(f"wrote {path}")
    return {"settings": json.loads(path.read_text())}


_COMMANDS = {job.__name__: job for job in (decode, sweep, serve, accuracy, monomoe, tune)}


def _card() -> str:
    import torch

    return torch.cuda.get_device_name()


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "command",
        nargs="?",
        choices=_COMMANDS,
        default="decode",
        help="decode (default): a step of all 40 layers; sweep: the same for batches up to 256, "
        "an 8k context and skewed routing; serve: `vllm bench serve` on them; "
        "accuracy: four layers against transformers; monomoe: FlashInfer's kernel beside ours; "
        "tune: rewrite this card's launch settings",
    )
    add("--weights", choices=["fp8", "bf16"], default="fp8")
    add("--batches", type=int, nargs="+", default=[1, 8, 32, 128], metavar="N")
    add("--drafts", type=int, default=0, metavar="N", help="MTP draft tokens")
    add("--context", type=int, default=16, metavar="N", help="with decode: tokens in each prompt")
    add("--routing", choices=["uniform", "skewed"], default="uniform", help="with decode")
    add("--prefills", type=int, nargs="+", default=[], metavar="N", help="also time such prompts")
    add("--traces", type=int, nargs="+", default=[], metavar="N", help="profile these batches")
    add("--chart", type=Path, metavar="FILE", help="also draw the steps, as SVG")
    add("--kernels", action="store_true", help="also time each kernel")
    add(
        "--stock-site",
        type=Path,
        metavar="DIR",
        help="a folder with an unpatched vllm/ (default: this vLLM with our kernels off)",
    )
    add("--json", type=Path, metavar="FILE", help="also write every figure here")
    options = parser.parse_args()
    if min(*options.batches, *options.prefills, options.context) < 1 or options.drafts < 0:
        parser.error("batches and lengths must be positive, and drafts must not be negative")
    if options.kernels and options.drafts:
        parser.error("--kernels takes no drafts")
    if not set(options.traces) <= set(_SWEEP if options.command == "sweep" else options.batches):
        parser.error("--traces names a batch that is not measured")
    if options.stock_site and not (options.stock_site / "vllm").is_dir():
        parser.error(f"there is no vllm/ in {options.stock_site}")
    return options


def main() -> None:
    options = _parse()
    if host.device() != "hopper":
        sys.exit("error: the benchmarks need a Hopper GPU (H100 or H200), and none was found")
    host.configure_environment()
    result = _COMMANDS[options.command](options)
    print(f"Measured on one {_card()}.")
    if options.json:
        options.json.write_text(json.dumps({"card": _card()} | result))


if __name__ == "__main__":
    main()
