"""An attention layer's decode step, with stock's five launches or our two.

Both sides run between our projections, whose weights load early only if the chain is unbroken.
"""

import dataclasses
import functools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from vllm.kernels.triton.fused_sigmoid_gate_mul import fused_sigmoid_gate_mul

from benchmarks import report
from benchmarks.failures import carry_on, keeps_earlier_rows
from scripts.harness.attention_inputs import paged_batch, paged_cache
from scripts.harness.attention_layer import attention_layer, describe_step, in_step
from scripts.harness.inputs import activations, matrix, relative_error
from scripts.harness.timing import graph_microseconds
from vllm_graft.adapters.fused_attention import heads_of
from vllm_graft.kernels.attention.launcher import Batch, Settings, attend, default_settings
from vllm_graft.kernels.attention.reference import attend_reference
from vllm_graft.kernels.heads.launcher import HEAD
from vllm_graft.kernels.linear.launcher import linear

LENGTHS = (200, 1_200, 16_000, 64_000)
# Requests, and the new tokens of each.
SHAPES = ((1, 1), (2, 1), (4, 1), (8, 1), (16, 1), (24, 1), (32, 1), (1, 4), (2, 4), (4, 4), (8, 4))
_LARGE = ((48, 1), (64, 1), (128, 1), (256, 1), (20, 4), (48, 4))
# Larger batches, of even and uneven lengths, and one long request among short ones.
_EXTRAS = (
    *([(length, new)] * count for length in (280, 16_000) for count, new in _LARGE),
    *([(200 + 2_200 * i // count, new) for i in range(count)] for count, new in _LARGE),
    [(64_000, 1)] + [(200, 1)] * 7,
    [(64_000, 1)] + [(200, 1)] * 63,
)
SETTINGS = (
    Settings(32, 2),
    Settings(32, 2, least_tiles=2),
    Settings(32, 3),
    Settings(32, 5),
    Settings(32, 1, blocks=2),
    Settings(32, 2, blocks=2),
    Settings(16, 4),
    Settings(16, 2, blocks=2),
)
_COLUMNS = {
    "Requests": "{requests}",
    "New tokens": "{new}",
    "Context": "{context}",
    "Projections alone, us": "{projections_us:.1f}",
    "With stock's, us": "{stock_us:.1f}",
    "With ours, us": "{ours_us:.1f}",
    "At best": "{best_us:.1f}",
    "Best settings": "{best}",
    "Stock's error": "{stock_error:.1e}",
    "Our worst": "{our_error:.1e}",
}
_PAGE_ROWS = 1088
_ALLOWED_ERROR = 3 * 2**-8  # The queries, the weights and the output are rounded to BF16.

Requests = Sequence[tuple[int, int]]  # The cached and the new tokens of each.
Middle = Callable[[torch.Tensor, int], torch.Tensor]  # From qkv and a layer's index to the output.


class Model:
    """Layers with projections and pages of their own, but for contexts that overflow L2 anyway."""

    def __init__(self, layer: Any, config: Any, layers: int, pages: int, page_rows: int) -> None:
        self.layer, self.config, self.heads = layer, config, heads_of(layer)
        self.device, hidden = self.heads.angles.device, layer.hidden_size
        self.into = [matrix(self.device, True, self.heads.qkv_width, hidden) for _ in range(layers)]
        self.out_of = [matrix(self.device, True, hidden, layer.q_size) for _ in range(layers)]
        self.cache = layer.attn.kv_cache = paged_cache(
            self.device, self.heads.keys, pages, page_rows
        )

    def time(self, x: torch.Tensor, middle: Middle) -> float:
        def work() -> None:
            for index, (into, out_of) in enumerate(zip(self.into, self.out_of, strict=True)):
                linear(middle(linear(x, into)[0], index), out_of)

        return graph_microseconds(work) / len(self.into)

    def stock(self, positions: torch.Tensor, batches: Sequence[Batch]) -> Middle:
        steps = [describe_step(self.layer, self.config, batch) for batch in batches]

        def middle(qkv: torch.Tensor, index: int) -> torch.Tensor:
            with in_step(self.layer, self.config, steps[index]):
                *inputs, gate = self.layer._project_qkv_gate(qkv, positions)
                return fused_sigmoid_gate_mul(self.layer.attn(*inputs), gate)[0]

        return middle

    def ours(self, positions: torch.Tensor, batches: Sequence[Batch], settings: Settings) -> Middle:
        run = functools.partial(attend, read_early=True, settings=settings)
        return lambda qkv, index: run(qkv, positions, self.heads, self.cache, batches[index])


@keeps_earlier_rows
def measure_attention(
    cases: Sequence[Requests] = (),
    device: str = "cuda",
    sizes: dict[str, int] | None = None,
    layers: int = 6,
    page_rows: int = _PAGE_ROWS,
) -> Iterator[dict[str, Any]]:
    """A side that fails, or a setting whose result is wrong, gets NaN for its time."""
    cases = cases or [*([(n, new)] * count for n in LENGTHS for count, new in SHAPES), *_EXTRAS]
    pages = 1 + max(sum(-(-sum(request) // page_rows) for request in case) for case in cases)
    with attention_layer(torch.device(device), sizes or {}) as (layer, config):
        model = Model(layer, config, layers, pages, page_rows)
        for case in cases:
            yield _measure(model, case)
            torch.cuda.empty_cache()  # Each graph has left a pool behind.


def _measure(model: Model, requests: Requests) -> dict[str, Any]:
    batches = [paged_batch(model.cache, requests) for _ in model.into]
    places = [cached + token for cached, new in requests for token in range(new)]
    positions = torch.tensor([places] * 3, device=model.device)
    x = activations(model.device, len(places), model.layer.hidden_size)
    (qkv,) = linear(x, model.into[0])
    expected, _ = attend_reference(qkv, positions, model.heads, model.cache, batches[0])
    # Layers may share pages, so each side finds the cache as the reference did.
    touched = torch.cat([batch.slots for batch in batches])
    page, row = touched // model.cache.shape[2], touched % model.cache.shape[2]
    before = model.cache[page, :, row]

    def error_and_time(make: Callable[..., Middle], *settings: Settings) -> tuple[float, float]:
        try:
            model.cache[page, :, row] = before
            middle = make(positions, batches, *settings)
            error = relative_error(middle(qkv, 0), expected)
            return error, model.time(x, middle) if error < _ALLOWED_ERROR else math.nan
        except Exception:
            carry_on()
            return math.nan, math.nan

    default = default_settings(len(places), len(requests))
    ours = {_name(each): error_and_time(model.ours, each) for each in (*SETTINGS, default)}
    times = {name: time for name, (_, time) in ours.items()}
    best = min(times, key=lambda name: _worst_if_nan(times[name]))
    stock_error, stock_us = error_and_time(model.stock)
    contexts = dict.fromkeys(str(extreme(requests)[0]) for extreme in (min, max))
    return {
        "requests": len(requests),
        "new": batches[0].max_tokens,
        "context": " to ".join(contexts),
        "projections_us": model.time(x, lambda qkv, _: qkv[:, : model.heads.queries * HEAD]),
        "stock_us": stock_us,
        "ours_us": times[_name(default)],
        "best_us": times[best],
        "best": best,
        "stock_error": stock_error,
        "our_error": max((error for error, _ in ours.values()), key=_worst_if_nan),
        "settings_us": times,
    }


def _name(settings: Settings) -> str:
    return "/".join(map(str, dataclasses.astuple(settings)))


def _worst_if_nan(value: float) -> float:
    return math.inf if math.isnan(value) else value


def attention_tables(rows: Sequence[dict[str, Any]]) -> str:
    names = list(map(_name, SETTINGS))
    sweep = [
        [row["requests"], row["new"], row["context"]]
        + [f"{row['settings_us'][name]:.1f}" for name in names]
        for row in rows
    ]
    losses = (
        statistics.fmean(row["settings_us"][name] / row["best_us"] for row in rows)
        for name in names
    )
    sweep.append(["All", "", "Over the best", *(f"{loss:.3f}x" for loss in losses)])
    legend = "/".join(field.name for field in dataclasses.fields(Settings))
    return (
        f"{report.formatted_table(_COLUMNS, rows)}\nA layer in us, by {legend}\n"
        f"{report.table(['Requests', 'New tokens', 'Context', *names], sweep)}"
    )
