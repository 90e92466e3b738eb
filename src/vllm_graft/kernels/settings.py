"""How launches are shaped. `python -m benchmarks tune` writes the tables in tuned/."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path

import torch

TABLES = Path(__file__).parent / "tuned"
MAX_WARPS = 16


@dataclass(frozen=True)
class Settings:
    """Any values give a right result. `*_chunks` is how many loads a warp makes in turn."""

    # Projections with many rows, which fill the GPU several times over, and with few.
    tall_chunks: int = 2
    tall_groups: int = 1  # Groups of 8 tokens per block.
    short_chunks: int = 1
    short_groups: int = 1
    up_chunks: int = 2
    up_items: int = 12  # Items that the up kernel works on at once.
    down_items: int = 9
    down_splits: int = 2
    prefetch_down: int = 1  # Whether the up kernel fetches the down projections into L2.
    # MiB of the next layer's weights to fetch while the router runs, and while the sum is taken.
    routing_mib: int = 0
    summing_mib: int = 0


def warps_for(chunks: int, chunks_per_warp: int) -> int:
    return min(-(-chunks // chunks_per_warp), MAX_WARPS)


def card_name(device: torch.device) -> str:
    return (
        "h200" if device.type == "cuda" and "H200" in torch.cuda.get_device_name(device) else "h100"
    )


@functools.cache
def tuned(device: torch.device, is_fp8: bool, tokens: int) -> Settings:
    """The settings for the nearest tuned batch at or above this one. The H100's are the default."""
    path = TABLES / f"{card_name(device)}.json"
    table = json.loads((path if path.exists() else TABLES / "h100.json").read_text())
    batches = {int(batch): row for batch, row in table["fp8" if is_fp8 else "bf16"].items()}
    nearest = min((batch for batch in batches if batch >= tokens), default=max(batches))
    return Settings(**batches[nearest])
