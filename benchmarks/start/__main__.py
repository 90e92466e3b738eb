"""Times `vllm serve` of Qwen3.6-35B-A3B's shape from its start to its first completion.

Both sides start with empty caches. Ours also has the cache that is baked without a GPU.
"""

import argparse
import importlib.util
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks import report
from benchmarks.start import events, requests
from benchmarks.usage import require_hopper, stock_site
from scripts.harness import geometry
from scripts.harness.engine import model_flags
from scripts.harness.server import Server, ServerError, serve
from scripts.harness.tiny_model import byte_tokenizer
from vllm_graft.caches import bake
from vllm_graft.child import vllm_environment
from vllm_graft.kernels.build import BuildError
from vllm_graft.runtime import caches
from vllm_graft.runtime.identity import verify_tree
from vllm_graft.stage.caches import bake_cache, baked_name
from vllm_graft.warm.harvest import variables

_RECIPES = Path(__file__).parents[2] / "src/vllm_graft/caches/recipes"
_PROMPT = list(range(40, 140))
_HOUR = 3600.0


def measure(
    model: Path,
    flags: list[str],
    environment: dict[str, str],
    limit: float,
    scratch: Path,
    afterwards: Callable[[Server], None] | None = None,
) -> dict[str, Any]:
    """`seconds` is None if the server was not ready within `limit`.

    `afterwards` gets the server once it has been timed.
    """
    scratch.mkdir()
    log, answered = scratch / "events.jsonl", None
    empty = variables(scratch) | {"CUDA_CACHE_PATH": str(scratch / "cuda")}
    environment = environment | empty | {events.VARIABLE: str(log)}
    flags = ["--worker-cls=benchmarks.start.worker.TimedWorker", *flags]
    began = time.time()
    try:
        with serve(model, flags, log=scratch / "log", environment=environment, timeout=limit) as s:
            s.complete(_PROMPT, max_tokens=16)
            answered = time.time()
            if afterwards:
                afterwards(s)
    except ServerError:
        if time.time() - began < limit:
            raise
    logged = events.read(log)
    timed = [event for event in logged if not answered or event["time"] <= answered]
    return {
        "seconds": answered and answered - began,
        "limit": limit,
        "phases": events.phases(timed, began, answered),
        "work": events.work(timed, scratch / caches.DEEP_GEMM),
        "events": logged,
        "log": (scratch / "log").read_text(errors="replace"),
    }


def start_table(sides: dict[str, dict[str, Any]]) -> str:
    def total(run: dict[str, Any]) -> str:
        return f"{run['seconds']:.1f}" if run["seconds"] else f"over {run['limit']:.0f}"

    def phase(run: dict[str, Any], name: str) -> str:
        return f"{run['phases'][name]:.1f}" if name in run["phases"] else ""

    def work(run: dict[str, Any], name: str) -> str:
        return f"{sum(run['work'][name]):.1f} in {len(run['work'][name])}"

    runs = list(sides.values())
    names = dict.fromkeys(name for run in runs for name in run["phases"])
    rows = [["To the first completion", *map(total, runs)]]
    rows += [[name, *(phase(run, name) for run in runs)] for name in names]
    rows += [
        [f"Of all that: {name}", *(work(run, name) for run in runs)] for name in runs[0]["work"]
    ]
    return report.table(["Seconds", *map(str.capitalize, sides)], rows)


def _only_baked(scratch: Path, recording: bool) -> tuple[Path, Path]:
    """A folder with the install's baked cache and no warmed one, and the release's recipe."""
    spec = importlib.util.find_spec("vllm")
    assert spec and spec.origin
    site = Path(spec.origin).parents[1]
    kit, folder = verify_tree(site), caches.caches_folder(site)
    if folder is None:
        sys.exit(f"error: {caches.VARIABLE} turns the caches off")
    baked, recipe = folder / baked_name(kit.release), _RECIPES / f"{kit.release}.json"
    if caches.objection(baked, kit.digest, kit.release, None):
        if recording and recipe.exists():
            bake.prune(recipe)
        print(bake_cache("h100", kit.release, site, recipe, sealed=True))
    (scratch / "caches").mkdir()
    (scratch / "caches" / baked.name).symlink_to(baked)
    return scratch / "caches", recipe


def _model_folder(text: str) -> Path:
    if not Path(text, "config.json").is_file():
        raise argparse.ArgumentTypeError(f"there is no config.json in {text}")
    return Path(text)


def _model(options: argparse.Namespace, scratch: Path) -> tuple[Path, list[str]]:
    """The model's folder, and the flags that it needs."""
    if options.model:
        has_weights = any(options.model.glob("*.safetensors"))
        return options.model, [] if has_weights else ["--load-format=dummy"]
    model = geometry.write_config(scratch / "model", options.weights == "fp8", options.layers)
    byte_tokenizer(geometry.VOCABULARY).save_pretrained(model)
    return model, ["--load-format=dummy", "--language-model-only"]


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.start", description=__doc__)
    add = parser.add_argument
    add("flags", nargs="*", metavar="VLLM_ARGUMENT", help="for both servers, after --")
    add("--model", type=_model_folder, metavar="DIR", help="serve this, with its vision tower")
    add("--weights", choices=["fp8", "bf16"], default="fp8")
    add("--layers", type=int, default=40, metavar="N")
    add("--drafts", type=int, default=0, metavar="N", help="MTP draft tokens")
    add("--stock-site", type=stock_site, metavar="DIR", help="as for `python -m benchmarks`")
    add("--stock-limit", type=float, metavar="X", help="stop stock at X times our seconds; 0: skip")
    add("--record", action="store_true", help="add our side's Triton kernels to the recipe")
    add("--json", type=Path, metavar="FILE", help="also write every figure, and the logs, here")
    options = parser.parse_args()
    if options.layers < 4 or options.drafts < 0 or (options.stock_limit or 0) < 0:
        parser.error("there must be 4 layers or more; drafts and the limit must not be negative")
    return options


def main() -> None:
    options = _parse()
    require_hopper()
    sides: dict[str, dict[str, Any]] = {}
    refusals: list[Exception] = []
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        baked, recipe = _only_baked(scratch, options.record)
        model, needed = _model(options, scratch)

        def send_requests(server: Server) -> None:
            try:
                requests.send_all(server, "--language-model-only" not in needed + options.flags)
            except ServerError as error:
                refusals.append(error)  # What was compiled until then is still worth recording.

        def run(side: str, environment: dict[str, str], limit: float) -> None:
            flags = [*needed, *model_flags(options.drafts, environment), *options.flags]
            afterwards = send_requests if options.record and side == "ours" else None
            sides[side] = measure(model, flags, environment, limit, scratch / side, afterwards)
            if options.json:
                options.json.write_text(json.dumps(sides))

        run("ours", {"VLLM_GRAFT_KERNELS": "require", caches.VARIABLE: str(baked)}, _HOUR)
        if options.record:
            added = events.record(sides["ours"]["events"], recipe)
            print(f"{recipe} has {added} more Triton kernels.")
            for kernel in events.unlisted(sides["ours"]["events"]):
                print(f"A recipe cannot list {kernel}.")
        if options.stock_limit != 0:
            limit = options.stock_limit and options.stock_limit * sides["ours"]["seconds"]
            off = {"VLLM_GRAFT_KERNELS": "0", caches.VARIABLE: "0"}
            run("stock", vllm_environment(options.stock_site) | off, limit or _HOUR)

    print(start_table(dict(reversed(sides.items()))))
    if stock := sides.get("stock"):
        ratio = (stock["seconds"] or stock["limit"]) / sides["ours"]["seconds"]
        print(f"Ours answers {'' if stock['seconds'] else 'over '}{ratio:.2f}x sooner.")
    warm_up = os.environ.get("VLLM_DEEP_GEMM_WARMUP", "the default")
    print(f"Measured on one {torch.cuda.get_device_name()}. VLLM_DEEP_GEMM_WARMUP was {warm_up}.")
    if refusals:
        sys.exit(f"error: the recording is incomplete, as a request failed: {refusals[0]}")


if __name__ == "__main__":
    try:
        main()
    except (ServerError, BuildError) as failure:
        sys.exit(f"error: {failure}")
