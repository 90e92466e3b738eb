"""Finds the launch settings for this card.

Neighbouring kernels overlap, so a setting is judged by the time of whole decoder layers.
"""

import dataclasses
import itertools
import json
from pathlib import Path

import torch

from benchmarks.contest import Choices, improve
from scripts.harness import inputs
from scripts.harness.timing import graph_microseconds
from vllm_graft.kernels.gated_delta.launcher import gated_delta_decode
from vllm_graft.kernels.gated_delta.layer import Requests
from vllm_graft.kernels.linear.launcher import linear
from vllm_graft.kernels.moe.launcher import moe
from vllm_graft.kernels.norm.launcher import add_norm
from vllm_graft.kernels.settings import Settings, card_name, tuned

BATCHES = (1, 2, 4, 8, 16, 32, 64, 96, 128)
BLOCK_CHOICES: Choices = {
    "up_blocks": (2, 3, 6, 12, 24, 48, 96),
    "up_stages": (1, 2, 3),
    "up_copies_plan": (False, True),
    "router_groups": (1, 2, 4),
    "down_warps": (9, 12, 16),
    "guessed_mib": (0, 8, 16, 24),
}
CHOICES: Choices = {
    "tall_groups": (1, 2, 4),
    "short_groups": (1, 2, 4),
    "tall_stages": (2, 3, 4),
    "tall_alone": (False, True),
    "short_stages": (2, 4),
    "short_alone": (False, True),
    **BLOCK_CHOICES,
}
_LAYERS = 4
_STATES = 32  # At least so many are in use, as in the real model, so that L2 cannot keep them.


class Layer:
    """A gated-delta decoder layer on our kernels alone."""

    def __init__(self, device: torch.device, is_fp8: bool) -> None:
        self.norm = inputs.activations(device, 2048, std=0.1)
        self.qkvz = inputs.matrix(device, is_fp8, 12288, 2048)
        self.ba = inputs.matrix(device, False, 64, 2048)
        self.gated_delta = inputs.gated_delta_weights(device)
        self.cache = inputs.gated_delta_cache(self.gated_delta, max(BATCHES) + 1)
        self.slots = 1 + torch.arange(max(BATCHES), dtype=torch.int32, device=device)[:, None]
        self.out = inputs.matrix(device, is_fp8, 2048, 4096)
        self.moe = inputs.moe_weights(device, is_fp8)

    def __call__(
        self, x: torch.Tensor, residual: torch.Tensor, first_slot: int, settings: Settings
    ) -> torch.Tensor:
        x = add_norm(x, residual, self.norm, 1e-6)
        qkvz, ba = linear(x, self.qkvz, self.ba, settings=settings)
        requests = Requests(self.slots[first_slot : first_slot + len(x)])
        x = gated_delta_decode(
            qkvz, ba, self.gated_delta, self.cache, requests, read_state_early=True
        )
        x = add_norm(linear(x, self.out, settings=settings)[0], residual, self.norm, 1e-6)
        return moe(x, self.moe, settings=settings)


def layer_microseconds(layers: list[Layer], tokens: torch.Tensor, settings: Settings) -> float:
    passes = max(_STATES // (len(layers) * len(tokens)), 2)

    def run() -> None:
        x, residual = tokens, 4 * tokens  # The tokens dominate, which keeps routing uniform.
        for turn, layer in itertools.product(range(passes), layers):
            x = layer(x, residual, turn * len(tokens) % max(BATCHES), settings)

    return graph_microseconds(run, replays=5) / (passes * len(layers))


def descend(layers: list[Layer], batch: int, start: Settings) -> tuple[Settings, float]:
    """The best settings, and their us per layer."""
    tokens = inputs.activations(layers[0].norm.device, batch, 2048)
    # Many short blocks pay off only together with these, so no single change would lead there.
    short_blocks = dataclasses.replace(
        start, up_blocks=min(3 * batch, 48), up_stages=2, up_copies_plan=False
    )
    return improve(
        lambda settings: layer_microseconds(layers, tokens, settings),
        (start, short_blocks),
        CHOICES,
    )


def tune(folder: Path) -> Path:
    device, table = torch.device("cuda"), {}
    for weights in ("fp8", "bf16"):
        layers, rows = [Layer(device, weights == "fp8") for _ in range(_LAYERS)], []
        for batch in BATCHES:
            best, time = descend(layers, batch, tuned(device, weights == "fp8", batch))
            print(f"{weights} batch {batch:3}: {time:6.1f} us a layer", flush=True)
            rows.append(f'    "{batch}": {json.dumps(dataclasses.asdict(best))}')
        table[weights] = ",\n".join(rows)
    sections = ",\n".join(f'  "{weights}": {{\n{rows}\n  }}' for weights, rows in table.items())
    path = folder / f"{card_name(device)}.json"
    path.write_text(f"{{\n{sections}\n}}\n")
    return path
