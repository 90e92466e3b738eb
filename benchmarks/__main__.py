"""Measures our kernels against stock vLLM on a Hopper GPU, with Qwen3.6-35B-A3B's shape."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from benchmarks import report
from scripts.harness import host


def decode(options: argparse.Namespace) -> dict[str, Any]:
    from benchmarks.decode import measure_decode
    from benchmarks.engine import run_job

    job = {name: getattr(options, name) for name in ("batches", "drafts", "context")}
    job["is_fp8"] = options.weights == "fp8"
    stock = run_job(measure_decode, "stock", options.stock_site, **job)
    ours = run_job(measure_decode, "ours", None, trace=True, kernels=options.kernels, **job)
    print(report.step_table(stock["step_ms"], ours["step_ms"]))
    print(f"GPU memory: stock {stock['memory_mib']:.0f} MiB, ours {ours['memory_mib']:.0f} MiB\n")
    print(report.trace_table(ours["trace"]))
    if options.kernels:
        print(report.kernel_table(ours["kernels"]))
    return {"stock": stock, "ours": ours}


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


_COMMANDS = {"decode": decode, "accuracy": accuracy, "tune": tune}


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "command",
        nargs="?",
        choices=_COMMANDS,
        default="decode",
        help="decode (default): a step of all 40 layers; accuracy: four layers against "
        "transformers; tune: rewrite this card's launch settings",
    )
    add("--weights", choices=["fp8", "bf16"], default="fp8")
    add("--batches", type=int, nargs="+", default=[1, 8, 32, 128], metavar="N")
    add("--drafts", type=int, default=0, metavar="N", help="MTP draft tokens")
    add("--context", type=int, default=16, metavar="N", help="with decode: tokens in each prompt")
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

    import torch

    card = torch.cuda.get_device_name()
    print(f"Measured on one {card}.")
    if options.json:
        options.json.write_text(json.dumps({"card": card} | result))


if __name__ == "__main__":
    main()
