"""Decides which batches of BF16 experts our kernels take from FlashInfer on this card.

They take those where they are within 15% of the bandwidth floor, or 1.5x as fast as vLLM's Triton
path. It rewrites this card's table.
"""

import argparse
import itertools
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks import report
from benchmarks.blocks import stock_blocks
from benchmarks.timing import graph_microseconds
from scripts.harness import host

WIDTHS = (512, 256, 128)  # Qwen3.6-35B-A3B's experts on one GPU, and at TP 2 and 4.
TOKENS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
_NEAR_FLOOR, _FAR_AHEAD = 1.15, 1.5
_LAYERS = 8  # Even one token's experts then overflow L2.
_TABLES = Path(__file__).parent.parent / "src/vllm_graft/kernels/tuned"
_COLUMNS = {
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
    from benchmarks.cases import moe_case
    from vllm_graft.adapters.moe import weights_of
    from vllm_graft.kernels.moe.takeover import shape_name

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


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.takeover", description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure here")
    options = parser.parse_args()
    if host.device() != "hopper":
        sys.exit("error: the benchmarks need a Hopper GPU (H100 or H200), and none was found")
    host.configure_environment()
    from vllm_graft.kernels.moe.takeover import table_path

    rows = [row for width in WIDTHS for row in measure_takeover(width)]
    cells = ([cell.format(**row) for cell in _COLUMNS.values()] for row in rows)
    print(report.table(list(_COLUMNS), cells))
    lines = (f"  {json.dumps(shape)}: {runs}" for shape, runs in table_of(rows).items())
    path = table_path(_TABLES, torch.device("cuda"))
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(f"wrote {path}\nMeasured on one {torch.cuda.get_device_name()}.")
    if options.json:
        options.json.write_text(json.dumps({"card": torch.cuda.get_device_name(), "moe": rows}))


if __name__ == "__main__":
    main()
