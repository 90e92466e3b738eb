"""The batches of BF16 experts that our kernels take from FlashInfer, which keeps all others.

`python -m benchmarks takeover` writes the tables, one for each card.
"""

import functools
import json
from pathlib import Path

import torch

from vllm_graft.kernels.moe.weights import MoeWeights
from vllm_graft.kernels.settings import TABLES, card_name


def table_path(folder: Path, device: torch.device) -> Path:
    return folder / f"{card_name(device)}-takeover.json"


def shape_name(weights: MoeWeights) -> str:
    experts = f"{weights.top_k} of {weights.local_experts} experts"
    return f"{experts}, {weights.up.depth} x {weights.down.depth}"


def taken_batches(weights: MoeWeights) -> list[list[int]]:
    """The first and last count of tokens of each run. A shape that was not measured has none."""
    if weights.expert_map is not None:
        return []
    return _table(weights.up.values.device).get(shape_name(weights), [])


@functools.cache
def _table(device: torch.device) -> dict[str, list[list[int]]]:
    path = table_path(TABLES, device)
    return json.loads(path.read_text()) if path.exists() else {}
