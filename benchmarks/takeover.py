"""Decides which batches of BF16 experts our kernels take from FlashInfer on this card.

They take those where they are within 15% of the bandwidth floor, or 1.5x as fast as vLLM's Triton
path.
"""

import itertools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.blocks import stock_blocks
from scripts.harness.timing import graph_microseconds
from vllm_graft.kernels.moe.takeover import shape_name, table_path

WIDTHS = (512, 256, 128)  # Qwen3.6-35B-A3B's experts on one GPU, and at TP 2 and 4.
TOKENS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
_NEAR_FLOOR, _FAR_AHEAD = 1.15, 1.5
_LAYERS = 8  # Even one token's experts then overflow L2.
COLUMNS = {
    "Shape": "{shape}",
    "Tokens": "{tokens}",
    "Floor, us": "{floor_us:.1f}",
    "Triton, us": "{triton_us:.1f}",
    "Ours, us": "{ours_us:.1f}",
    "Taken": "{taken}",
}


def is_taken(floor_us: float, triton_us: float, ours_us: float) -> bool:
    return ours_us <= _NEAR_FLOOR * floor_us or triton_us >= _FAR_AHEAD * ours_us


def table_of(rows: list[dict[str, Any]]) -> dict[str, list[list[int]]]:
    """A batch between two measured ones is taken if both are."""
    table: dict[str, list[list[int]]] = {row["shape"]: [] for row in rows}
    for (shape, taken), run in itertools.groupby(rows, lambda row: (row["shape"], row["taken"])):
        if taken:
            tokens = [row["tokens"] for row in run]
            table[shape].append([tokens[0], tokens[-1]])
    return table


def _bytes_per_us() -> float:
    """What the card moves in a large copy, read and written."""
    source, target = torch.randn(2, 2**28, device="cuda")
    return 2 * source.nbytes / graph_microseconds(lambda: torch.neg(source, out=target))


def _compare(blocks: list[Any], tokens: int, bandwidth: float) -> dict[str, Any]:
    from scripts.harness.cases import moe_case
    from vllm_graft.adapters.moe import weights_of

    cases = [moe_case(block.experts, tokens) for block in blocks]
    totals = {
        "floor_us": sum(case.least_bytes for case in cases) / bandwidth,
        "triton_us": graph_microseconds(lambda: [case.stock() for case in cases], 5),
        "ours_us": graph_microseconds(lambda: [case.ours() for case in cases], 5),
    }
    times = {name: total / len(cases) for name, total in totals.items()}
    shape = shape_name(weights_of(blocks[0].experts))
    return {"shape": shape, "tokens": tokens, **times, "taken": is_taken(**times)}


def measure_takeover(width: int) -> Iterator[dict[str, Any]]:
    from vllm_graft.adapters import moe

    bandwidth = _bytes_per_us()
    sizes = {"moe_intermediate_size": width, "shared_expert_intermediate_size": width}
    with (
        tempfile.TemporaryDirectory() as folder,
        stock_blocks(Path(folder), False, _LAYERS, "triton", **sizes) as model,
    ):
        blocks = [layer.mlp for layer in model]
        for block in blocks:
            block.experts.graft_kernel = moe.forward
        yield from (_compare(blocks, tokens, bandwidth) for tokens in TOKENS)


def write_table(folder: Path, rows: list[dict[str, Any]]) -> Path:
    lines = (f"  {json.dumps(shape)}: {runs}" for shape, runs in table_of(rows).items())
    path = table_path(folder, torch.device("cuda"))
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return path
