"""Measures our kernels against stock vLLM on a Hopper GPU, with Qwen3.6-35B-A3B's shape."""

import argparse
import json
import os
import runpy
import sys
from pathlib import Path
from typing import Any

from benchmarks import models, report
from benchmarks.failures import failing_at_the_end
from benchmarks.steps import SWEEP, decode, sweep
from benchmarks.usage import require_hopper, stock_site
from scripts.harness.engine import run_job

_TABLES = Path(__file__).parent.parent / "src/vllm_graft/kernels/tuned"


def serve(options: argparse.Namespace) -> dict[str, Any]:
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
    from scripts.harness.accuracy import measure_accuracy

    result = measure_accuracy(options.weights == "fp8", options.drafts, options.stock_site)
    errors = ([side, f"{error:.5f}"] for side, error in result["logprob_error"].items())
    print(report.table(["Side", "Mean error of a log-probability"], errors))
    if result["kernels"]:
        print(report.kernel_table(result["kernels"]))
    return result


def tune(options: argparse.Namespace) -> dict[str, Any]:
    from benchmarks.tune import tune

    if options.models:
        return _tune_shards(options)
    path = tune(_TABLES)
    print(f"wrote {path}")
    return {"settings": json.loads(path.read_text())}


def _tune_shards(options: argparse.Namespace) -> dict[str, Any]:
    from benchmarks import contest, shards

    is_fp8, batches = options.weights == "fp8", options.tokens or shards.TOKENS
    layers = dict.fromkeys(
        layer
        for sizes in options.models
        for ranks in options.ranks or [1]
        for layer in shards.shard_layers(sizes, ranks)
    )
    runs = (shards.measure_layer(layer, is_fp8, batches) for layer in layers)
    return {"shapes": contest.keep(runs, contest.COLUMNS, _TABLES)}


def routed(options: argparse.Namespace) -> dict[str, Any]:
    from benchmarks import contest, routed

    is_fp8, batches = options.weights == "fp8", options.tokens or routed.TOKENS
    runs = (
        routed.measure_routed(sizes, ranks, is_fp8, batches, options.moe_backend)
        for sizes in options.models or [models.MODELS["35B-A3B"]]
        for ranks in options.ranks or routed.RANKS
    )
    return {"shapes": contest.keep(runs, contest.COLUMNS | {"Sent by a rank": "{sent}"}, _TABLES)}


def wide(options: argparse.Namespace) -> dict[str, Any]:
    from benchmarks import wide

    chosen = options.models or [models.MODELS["35B-A3B"]], options.ranks or [1]
    return {"shapes": wide.keep(*chosen, options.weights == "fp8", options.tokens, _TABLES)}


def takeover(options: argparse.Namespace) -> dict[str, Any]:
    from benchmarks import takeover

    rows = [row for width in takeover.WIDTHS for row in takeover.measure_takeover(width)]
    print(report.formatted_table(takeover.COLUMNS, rows))
    print(f"wrote {takeover.write_table(_TABLES, rows)}")
    return {"moe": rows}


def experts(options: argparse.Namespace) -> dict[str, Any]:
    from benchmarks import experts

    rows = list(experts.measure_experts(options.prefills or experts.TOKENS))
    print(report.formatted_table(experts.COLUMNS, rows))
    return {"moe": rows}


def attention(options: argparse.Namespace) -> dict[str, Any]:
    from benchmarks import attention

    rows = list(attention.measure_attention())
    print(attention.attention_tables(rows))
    return {"attention": rows}


def prefill(options: argparse.Namespace) -> dict[str, Any]:
    from benchmarks import gated_delta_prefill as layer

    rows = layer.measure_gated_delta_prefill(options.prefills or layer.LENGTHS)
    print(layer.gated_delta_prefill_table(rows))
    return {"gated_delta": rows}


def prompt_norms(options: argparse.Namespace) -> dict[str, Any]:
    from benchmarks import prompt_norms

    rows = list(prompt_norms.measure_prompt_norms(options.prefills or prompt_norms.TOKENS))
    print(report.formatted_table(prompt_norms.COLUMNS, rows))
    return {"prompt_norms": rows}


def ring(options: argparse.Namespace) -> dict[str, Any]:
    from benchmarks import ring

    sweep = options.batches, options.drafts, options.lengths, options.strands
    rows = list(ring.measure_ring(*sweep, with_stock=not options.no_stock))
    print(report.formatted_table(ring.COLUMNS, rows))
    return {"gated_delta": rows}


def sampling(options: argparse.Namespace) -> dict[str, Any]:
    from benchmarks import sampling

    rows = list(sampling.measure_sampling(options.batches, options.drafts))
    print(report.formatted_table(sampling.COLUMNS, rows))
    return {"sampling": rows}


def top_logits(options: argparse.Namespace) -> dict[str, Any]:
    from benchmarks import top_logits

    rows = list(top_logits.measure_top_logits())
    print(top_logits.tables(rows))
    return {"top_logits": rows}


_COMMANDS = {
    job.__name__: job
    for job in (
        decode,
        sweep,
        serve,
        accuracy,
        attention,
        monomoe,
        experts,
        prefill,
        prompt_norms,
        ring,
        routed,
        sampling,
        top_logits,
        tune,
        takeover,
        wide,
    )
}


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "command",
        nargs="?",
        choices=_COMMANDS,
        default="decode",
        help="decode (default): a step of all 40 layers; sweep: the same for batches up to 256, "
        "an 8k context and skewed routing; serve: real traffic over HTTP (see `serve --help`), or "
        "with --batches, `vllm bench serve`; "
        "draft_head, given first: the choice of a draft (see `draft_head --help`); "
        "attention: an attention layer's decode step, for each length and launch setting; "
        "accuracy: four layers against transformers; monomoe: FlashInfer's kernel beside ours; "
        "experts: the MoE block on each kernel; prefill: a gated-delta layer's prefill; "
        "ring: its decode step, with and without a ring; "
        "prompt_norms: a large batch's MoE block with the norms on either side; "
        "sampling: from the logits to the tokens; "
        "top_logits: from the hidden states to the tokens, by the 8-bit head and the whole one; "
        "routed: one expert-parallel rank's share, and record where ours win; "
        "wide: tune the wide linear kernel, and record where it wins; "
        "tune: rewrite this card's launch settings, or with --models, time and tune each large "
        "layer of those and record where ours win; takeover: rewrite its table of the BF16 "
        "batches that we take from FlashInfer. `start`, given first, times the first start.",
    )
    add("--weights", choices=["fp8", "bf16"], default="fp8")
    add("--batches", type=int, nargs="+", default=[1, 8, 32, 128], metavar="N")
    add("--drafts", type=int, default=0, metavar="N", help="MTP draft tokens")
    add("--context", type=int, default=16, metavar="N", help="with decode: tokens in each prompt")
    add("--routing", choices=["uniform", "skewed"], default="uniform", help="with decode")
    add("--prefills", type=int, nargs="+", default=[], metavar="N", help="prompt lengths to time")
    add("--lengths", type=int, nargs="+", default=[16], metavar="N", help="of the ring")
    add("--strands", type=int, nargs="+", default=[], metavar="N", help="ring: blocks for a head")
    add("--no-stock", action="store_true", help="ring: leave out vLLM, which is slow to compile")
    models.add_arguments(parser)
    add("--traces", type=int, nargs="+", default=[], metavar="N", help="profile these batches")
    add("--chart", type=Path, metavar="FILE", help="also draw the steps, as SVG")
    add(
        "--best-stock",
        action="store_true",
        help="with decode or sweep: give stock ReplaySSM, and an FP8 head for its drafts",
    )
    add("--kernels", action="store_true", help="also time each kernel")
    add(
        "--stock-site",
        type=stock_site,
        metavar="DIR",
        help="a folder with an unpatched vllm/ (default: this vLLM with our kernels off)",
    )
    add("--json", type=Path, metavar="FILE", help="also write every figure here")
    options = parser.parse_args()
    if (
        min(*options.batches, *options.prefills, *options.lengths, options.context) < 1
        or options.drafts < 0
    ):
        parser.error("batches and lengths must be positive, and drafts must not be negative")
    models.check_arguments(parser, options)
    if options.kernels and options.drafts:
        parser.error("--kernels takes no drafts")
    if not set(options.traces) <= set(SWEEP if options.command == "sweep" else options.batches):
        parser.error("--traces names a batch that is not measured")
    return options


def main() -> None:
    has_batches = any(word.startswith("--batch") for word in sys.argv)
    own_options = ["start", "draft_head"] if has_batches else ["start", "draft_head", "serve"]
    if sys.argv[1:] and sys.argv[1] in own_options:
        runpy.run_module(f"benchmarks.{sys.argv.pop(1)}", run_name="__main__")  # With its options.
        return
    options = _parse()
    require_hopper()
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")  # stdout is for the tables.
    with failing_at_the_end():
        result = _COMMANDS[options.command](options)
        print(f"Measured on one {report.card()}.")
        if options.json:
            options.json.write_text(json.dumps({"card": report.card()} | result))


if __name__ == "__main__":
    main()
