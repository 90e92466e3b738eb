"""Serves chat, reasoning and agents over HTTP from stock vLLM, the best stock and ours.

Flags after `--` go to every server. Exits 1 if a server, a row or a check fails.
"""

import argparse
import math
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.serve import tables
from benchmarks.serve.checks import CHECKS
from benchmarks.serve.results import Results
from benchmarks.serve.run import Run, Turn
from benchmarks.serve.sides import SIDES, Side, parse_variant
from benchmarks.serve.traffic import ROW_NAME, ROWS, ROWS_WITH_DRAFTS, Traffic
from benchmarks.usage import require_hopper, stock_site
from scripts.harness import host

_ROOM_FOR_BF16 = ("--max-num-seqs=128", "--max-model-len=32768")  # Its weights take 70 GB.


def _variant(text: str) -> Side:
    try:
        return parse_variant(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r}: {error}") from None


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks serve", description=__doc__)
    add = parser.add_argument
    add(
        "--rows",
        nargs="*",
        default=["timed"],
        metavar="[SIDE:]ROW",
        help="chat-N, reasoning-N or agents-N for N users; first-N for the first token of a prompt "
        f"of N; timed (the default) for the manual's rows; or a check: {', '.join(CHECKS)}",
    )
    add("--sides", nargs="*", choices=SIDES, default=list(SIDES), help="in this order")
    add(
        "--variant",
        type=_variant,
        action="append",
        default=[],
        metavar="'NAME=SIDE VARIABLE=VALUE... --FLAG...'",
        help="one more side; may be repeated",
    )
    add("--drafts", type=int, nargs="+", default=[0, 3], metavar="N", help="default: 0 3")
    add(
        "--acceptance",
        choices=["synthetic", "real"],
        default="synthetic",
        help="synthetic (the default) accepts two drafts in three, whatever they are",
    )
    add("--trace", nargs="+", default=[], metavar="[SIDE:]ROW", help="also profile these rows")
    add("--model", help="your checkpoint (default: Qwen3.6-35B-A3B's shape, with random weights)")
    add("--random-weights", action="store_true", help="with --model: do not read its weights")
    add("--weights", choices=["fp8", "bf16"], default="fp8", help="of the default model")
    add("--layers", type=int, default=40, metavar="N", help="of the default model")
    add("--shrink", type=int, default=1, metavar="N", help="divide all lengths, for a trial")
    add("--stock-site", type=stock_site, metavar="DIR", help="as for `python -m benchmarks`")
    add("--seconds", type=float, default=math.inf, help="stop after so long, and keep what is done")
    add("--json", type=Path, default=Path("serve.json"), metavar="FILE", help="is added to")
    split = arguments.index("--") if "--" in arguments else len(arguments)
    options = parser.parse_args(arguments[:split])
    options.flags = arguments[split + 1 :]

    options.sides = [Side(name, name) for name in options.sides] + options.variant
    names = [side.name for side in options.sides]
    if not names or len(set(names)) < len(names):
        parser.error("name at least one side, and none twice")
    for entries, others in ((options.rows, ("timed", *CHECKS)), (options.trace, ())):
        for side, _, row in (entry.rpartition(":") for entry in entries):
            if side and side not in names:
                parser.error(f"{side}:{row} names a side that is not run")
            if row not in others and not ROW_NAME.fullmatch(row):
                parser.error(f"{row!r} is no row: give one like {', '.join((*ROWS[4:8], *others))}")
    if not options.rows and not options.trace:
        parser.error("name a row to run or to trace")
    if min(options.shrink, options.seconds) <= 0 or options.layers < 4 or min(options.drafts) < 0:
        parser.error(
            "--shrink and --seconds must be positive, --layers 4 or more, --drafts 0 or more"
        )
    if not options.json.parent.is_dir():
        parser.error(f"--json: {options.json.parent} is not a folder")
    options.random_weights |= not options.model
    return options


def _turns(options: argparse.Namespace) -> list[Turn]:
    common = ["--load-format=dummy"] * options.random_weights
    common += _ROOM_FOR_BF16 * (options.weights == "bf16" and not options.model)
    synthetic, on_gpu, turns = options.acceptance == "synthetic", host.device() != "cpu", []
    for drafts in dict.fromkeys(options.drafts):
        timed = ROWS_WITH_DRAFTS if drafts else ROWS
        for side in options.sides:
            names, traces = (_for_side(side, each, timed) for each in (options.rows, options.trace))
            if names or traces:
                settled = side.settled(drafts, synthetic, common + options.flags, on_gpu)
                rows, checks = ([n for n in names if (n in CHECKS) == c] for c in (False, True))
                turns.append(Turn(settled, rows, checks, traces))
    return turns


def _for_side(side: Side, entries: list[str], timed: tuple[str, ...]) -> list[str]:
    parts = (entry.rpartition(":") for entry in entries)
    names = [row for owner, _, row in parts if owner in ("", side.name)]
    return list(dict.fromkeys(n for name in names for n in (timed if name == "timed" else [name])))


def _results(options: argparse.Namespace) -> Results:
    shape = f"Qwen3.6-35B-A3B's shape in {options.weights.upper()}, {options.layers} layers"
    model = (options.model or shape) + ", random weights" * options.random_weights
    model += f", lengths divided by {options.shrink}" * (options.shrink > 1)
    results = Results.read(options.json) if options.json.exists() else Results(model)
    if results.model != model:
        raise ValueError(f"{options.json} is for {results.model}: choose another with --json")
    return results


def _model(options: argparse.Namespace, scratch: Path) -> tuple[str, int]:
    """The model, and the size of its vocabulary."""
    from scripts.harness import geometry
    from scripts.harness.whole_model import write_model

    if not options.model:
        folder = write_model(scratch / "model", options.weights == "fp8", options.layers)
        return str(folder), geometry.VOCABULARY
    from transformers import PretrainedConfig

    config, _ = PretrainedConfig.get_config_dict(options.model)
    if not (vocabulary := config.get("text_config", config).get("vocab_size")):
        raise ValueError(f"{options.model} has no config.json with a vocab_size")
    return options.model, vocabulary


def main(arguments: list[str]) -> int:
    options, start = _parse(arguments), time.monotonic()
    if not options.model:
        require_hopper()
    host.configure_environment()
    with tempfile.TemporaryDirectory(prefix="graft-bench-") as scratch:
        try:
            results, (model, vocabulary) = _results(options), _model(options, Path(scratch))
        except (OSError, ValueError) as error:
            sys.exit(f"error: {error}")
        traffic = Traffic(vocabulary * 7 // 10, options.shrink)  # Special tokens come last.
        deadline = start + options.seconds
        run = Run(
            model,
            options.random_weights,
            options.stock_site,
            traffic,
            results,
            options.json,
            deadline,
        )
        failures = run.serve(_turns(options), Path(scratch))
    print(tables.all_tables(results), *(f"FAILED: {failure}" for failure in failures), sep="\n")
    print(f"Every figure is in {options.json}.")
    return 1 if failures else 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are stopped.
    sys.exit(main(sys.argv[1:]))
