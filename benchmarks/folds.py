"""A layer's chain of launches at small batch, with its norms and its choice folded and apart."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from scripts.harness.inputs import activations, matrix, moe_weights
from scripts.harness.timing import graph_microseconds
from vllm_graft.kernels.linear.launcher import linear
from vllm_graft.kernels.moe.launcher import moe
from vllm_graft.kernels.norm.launcher import FoldedNorm, add_norm

BATCHES = (1, 2, 4)
COLUMNS = {
    "Tokens": "{tokens}",
    "Apart, us a layer": "{apart:.2f}",
    "Norms folded": "{norms:.2f}",
    "Choice folded": "{choice:.2f}",
    "Both": "{both:.2f}",
    "Same bits": "{same}",
}
_FOLDS = {"apart": (0, 0), "norms": (1, 0), "choice": (0, 1), "both": (1, 1)}
_EPSILON = 1e-6


class Layer:
    """A gated-delta layer without its recurrence, which no fold touches."""

    def __init__(self, device: torch.device, is_fp8: bool, hidden: int, **experts: int) -> None:
        self.gain = activations(device, hidden, std=0.1)
        self.into = matrix(device, is_fp8, 6 * hidden, hidden), matrix(device, False, 64, hidden)
        self.out_of = matrix(device, is_fp8, hidden, 2 * hidden)
        self.experts = moe_weights(device, is_fp8, hidden, **experts)

    def __call__(self, x: Any, residual: Any, norms: bool, choice: bool) -> tuple[Any, Any]:
        x, residual, norm = self._norm(x, residual, norms)
        wide, _ = linear(x, *self.into, norm=norm)
        (x,) = linear(wide[:, : self.out_of.depth], self.out_of)
        x, residual, norm = self._norm(x, residual, norms)
        return moe(x, self.experts, norm=norm, folds_choice=choice), residual

    def _norm(self, x: Any, residual: Any, folds: bool) -> tuple[Any, Any, FoldedNorm | None]:
        if not folds:
            return add_norm(x, residual, self.gain, _EPSILON), residual, None
        norm = FoldedNorm(x, residual, self.gain, _EPSILON)
        return norm.out, norm.sum, norm


def measure_folds(
    is_fp8: bool,
    batches: Sequence[int] = BATCHES,
    device: str = "cuda",
    layers: int = 12,
    hidden: int = 2048,
    **experts: int,
) -> Iterator[dict[str, Any]]:
    torch.manual_seed(0)
    model = [Layer(torch.device(device), is_fp8, hidden, **experts) for _ in range(layers)]
    for tokens in batches:
        x = activations(torch.device(device), tokens, hidden)
        steps = {name: functools.partial(_step, model, x, *on) for name, on in _FOLDS.items()}
        first, *others = (step() for step in steps.values())
        times = {name: graph_microseconds(step, 41) / layers for name, step in steps.items()}
        yield {"tokens": tokens, "same": all(map(first.equal, others)), **times}


def _step(model: Sequence[Layer], x: torch.Tensor, norms: bool, choice: bool) -> torch.Tensor:
    residual = x.clone()
    for layer in model:
        x, residual = layer(x, residual, norms, choice)
    return x
