"""One FP8 MoE block of Qwen3.6-35B-A3B: vLLM's own layer against each of our kernels."""

import functools
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.blocks import stock_blocks
from scripts.harness import geometry, inputs
from scripts.harness.timing import graph_microseconds
from vllm_graft.kernels.grouped_moe.launcher import grouped_moe
from vllm_graft.kernels.moe import launcher as small
from vllm_graft.kernels.moe.reference import moe_reference

TOKENS = (16, 32, 64, 96, 128, 129, 256, 512, 1024, 2048, 4096, 8192)
_CALLS = 4  # In one graph. Each reads far more weights than L2 holds.
_JUDGED_ROWS = 256
COLUMNS = {
    "Routing": "{routing}",
    "Tokens": "{tokens}",
    "Stock, us": "{stock_us:.0f}",
    "Ours, us": "{ours_us:.0f}",
    "Ratio": "{ratio:.2f}x",
    "Small-batch, us": "{small_us:.0f}",
    "Grouped, us": "{grouped_us:.0f}",
    "Stock's error": "{stock_error:.4f}",
    "Our error": "{ours_error:.4f}",
    "Grouped's error": "{grouped_error:.4f}",
    "Stock, MiB": "{stock_mib:.0f}",
    "Ours, MiB": "{ours_mib:.0f}",
}


def _measure(call: Callable[[], torch.Tensor], reference: torch.Tensor) -> dict[str, float]:
    """The error is the median row's, so it leaves out the tokens whose near-ties stock flips."""
    error = call()[: len(reference)].double() - reference
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return {
        "mib": (torch.cuda.max_memory_allocated() - before) / 2**20,
        "error": float((error.norm(dim=-1) / reference.norm(dim=-1)).median()),
        "us": graph_microseconds(lambda: [call().shape for _ in range(_CALLS)], 5) / _CALLS,
    }


def _compare(block: Any, tokens: int) -> dict[str, float]:
    from vllm.v1.worker.workspace import init_workspace_manager, reset_workspace_manager

    from vllm_graft.adapters.moe import is_grouped, weights_of

    weights = weights_of(block.experts)
    x = inputs.activations(torch.device("cuda"), tokens, weights.up.depth)
    reference = moe_reference(x[:_JUDGED_ROWS], weights)
    block(x)  # What only a process's first call allocates is not this batch's.
    reset_workspace_manager()  # Stock keeps its largest buffers there, from call to call.
    init_workspace_manager(x.device)
    before = torch.cuda.memory_allocated()
    stock = _measure(lambda: block(x), reference)
    stock["mib"] += (torch.cuda.memory_allocated() - before) / 2**20
    sides = {"stock": stock}
    for name, kernel, most in (
        ("small", small.moe, small.MAX_TOKENS),
        ("grouped", grouped_moe, tokens),
    ):
        call = functools.partial(kernel, x, weights)
        sides[name] = (
            _measure(call, reference) if tokens <= most else dict.fromkeys(stock, math.nan)
        )
    ours = sides["ours"] = sides["grouped" if is_grouped(weights, tokens) else "small"]
    figures = {f"{side}_{name}": value for side in sides for name, value in sides[side].items()}
    return figures | {"ratio": stock["us"] / ours["us"]}


def measure_experts(batches: Sequence[int]) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder, stock_blocks(Path(folder), is_fp8=True) as model:
        for routing in ("uniform", "skewed"):
            geometry.refill(model, skewed=routing == "skewed")
            for tokens in batches:
                yield {"routing": routing, "tokens": tokens, **_compare(model[0].mlp, tokens)}
