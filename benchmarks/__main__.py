"""Measures our kernels against stock vLLM on a Hopper GPU, with Qwen3.6-35B-A3B's shape."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from benchmarks import report
from benchmarks.chart import step_chart
from scripts.harness import host


def decode(options: argparse.Namespace) -> dict[str, Any]:
    from benchmarks.decode import measure_decode
    from benchmarks.engine import run_job

    job = {name: getattr(options, name) for name in ("batches", "drafts", "context")}
    job |= {"is_fp8": options.weights == "fp8", "skewed": options.routing == "skewed"}
    stock = run_job(measure_decode, "stock", options.stock_site, **job)
    ours = run_job(measure_decode, "ours", None, trace=True, kernels=options.kernels, **job)
    print(report.step_table(stock["step_ms"], ours["step_ms"]))
    print(f"GPU memory: stock {stock['memory_mib']:.0f} MiB, ours {ours['memory_mib']:.0f} MiB\n")
    print(report.trace_table(ours["trace"]))
    if options.kernels:
        print(report.kernel_table(ours["kernels"]))
    if options.chart:
        title = f"One decode step: Qwen3.6-35B-A3B's shape, {options.weights.upper()}, {_card()}"
        options.chart.write_text(step_chart(title, stock["step_ms"], ours["step_ms"]))
    return {"stock": stock, "ours": ours}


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


_COMMANDS = {command.__name__: command for command in (decode, serve, accuracy, monomoe, tune)}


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
        help="decode (default): a step of all 40 layers; serve: `vllm bench serve` on them; "
        "accuracy: four layers against transformers; monomoe: FlashInfer's kernel beside ours; "
        "tune: rewrite this card's launch settings",
    )
    add("--weights", choices=["fp8", "bf16"], default="fp8")
    add("--batches", type=int, nargs="+", default=[1, 8, 32, 128], metavar="N")
    add("--drafts", type=int, default=0, metavar="N", help="MTP draft tokens")
    add("--context", type=int, default=16, metavar="N", help="with decode: tokens in each prompt")
    add("--routing", choices=["uniform", "skewed"], default="uniform", help="with decode")
    add("--chart", type=Path, metavar="FILE", help="with decode: also draw the steps, as SVG")
    add("--kernels", action="store_true", help="with decode: also time each kernel")
    add(
        "--stock-site",
        type=Path,
        metavar="DIR",
        help="a folder with an unpatched vllm/ (default: this vLLM with our kernels off)",
    )
    add("--json", type=Path, metavar="FILE", help="also write every figure here")
    options = parser.parse_args()
    if min(*options.batches, options.context) < 1 or options.drafts < 0:
        parser.error("batches and context must be positive, and drafts must not be negative")
    if options.kernels and (options.drafts or max(options.batches) > 128):
        parser.error("--kernels takes no drafts, and batches up to 128")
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
