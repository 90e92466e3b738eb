"""How launches are shaped. `python -m benchmarks tune` writes the tables in tuned/."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path

import torch

TABLES = Path(__file__).parent / "tuned"


@dataclass(frozen=True)
class Settings:
    """Any values give a right result, if the stages fit: each takes 32 KiB of shared memory."""

    # Projections with many rows, of which each block takes several tiles, and with few.
    tall_stages: int = 3
    tall_groups: int = 1  # Groups of 8 tokens per block.
    tall_blocks: int = 1  # Per multiprocessor.
    tall_alone: bool = True  # Whether two blocks are kept from sharing a multiprocessor.
    short_stages: int = 2
    short_groups: int = 1
    short_alone: bool = False
    up_stages: int = 1
    up_blocks: int = 3  # Per multiprocessor.
    down_warps: int = 9
    guessed_mib: int = 0  # Of the routed experts, fetched into L2 before any is chosen.
    up_copies_plan: bool = True  # Reading it in place lets many short blocks start sooner.
    router_groups: int = 1
    # Whether a small batch takes the large batches' kernels, which quantise activations. They read
    # an expert once, which wins under skewed routing. `tune` routes uniformly, so it keeps this.
    grouped: bool = False
    # The wide linear kernel, whose stages have other sizes.
    wide_tokens: int = 128  # Per block.
    wide_groups: int = 2  # Warpgroups per block, of 64 rows each.
    wide_splits: int = 1  # Of the depth.
    wide_stages: int = 2
    wide_prefetch: int = 0  # Steps of 128 depths past the stages, fetched early into L2.


@functools.cache
def multiprocessors(device: torch.device) -> int:
    """The CPU, where tests emulate the kernels, counts as a few."""
    if device.type != "cuda":
        return 5
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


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
