"""Tunes the wide linear kernel, and times it against what runs without it: ours, or stock's."""

import dataclasses
import functools
import itertools
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks import blocks, contest, shards
from benchmarks.failures import or_nan
from benchmarks.models import Sizes
from scripts.harness import inputs
from scripts.harness.timing import graph_microseconds
from vllm_graft.kernels import shapes
from vllm_graft.kernels.linear import wide as wide_linear
from vllm_graft.kernels.linear.launcher import linear, shape_name
from vllm_graft.kernels.linear.reference import linear_reference
from vllm_graft.kernels.matrix import Matrix
from vllm_graft.kernels.norm.launcher import add_norm
from vllm_graft.kernels.settings import Settings

Row = dict[str, Any]
Results = Sequence[torch.Tensor]

# The linear kernel stops at 32 tokens, and DeepGEMM takes a second tile after 128.
TOKENS = (1, 8, 16, 32, 33, 64, 96, 128, 129, 192, 256, 384, 512)
COLUMNS = {
    "Shape": "{shape}",
    "Tokens": "{tokens}",
    "Without, us": "{without_us:.1f}",
    "Untuned, us": "{untuned_us:.1f}",
    "Wide, us": "{wide_us:.1f}",
    "Ratio": "{ratio:.2f}x",
    "Error without": "{without_error:.1e}",
    "Wide's error": "{wide_error:.1e}",
    "Wrong settings": "{wrong}",
    "Taken": "{taken}",
}
_MARGIN = 1.02
_CUTS = 20  # The likeliest ways to cut a product into blocks.
_CHOICES: contest.Choices = {
    "wide_stages": (2, 3, 4, 6, 8, 12, 16),
    "wide_prefetch": (0, 4, 16),
}
_ROUNDING = 2**-8


def keep(
    models: Sequence[Sizes],
    ranks: Sequence[int],
    is_fp8: bool,
    batches: Sequence[int],
    folder: Path,
) -> list[Row]:
    """Prints and records each shape as it ends."""
    batches = sorted({min(tokens, wide_linear.MAX_TOKENS) for tokens in batches or TOKENS})
    rows = []
    os.environ.setdefault("VLLM_USE_DEEP_GEMM_E8M0", "0")  # As the kit loads a model.
    with tempfile.TemporaryDirectory() as own, blocks.stock_builder(Path(own), is_fp8, {}) as make:
        for sizes, count in itertools.product(models, ranks):
            projections = shards.projection_shapes(sizes, count)
            runs = (_projection(make, *shape, batches) for shape in projections)
            rows += contest.keep(runs, COLUMNS, folder)
    return rows


def _projection(
    make: Callable[..., Any], rows: int, depth: int, rider_rows: int, batches: Sequence[int]
) -> Iterator[Row]:
    """As in a model, a short kernel comes between two products. Times include that norm."""
    from vllm_graft.adapters.linear import matrix_of, most_tokens

    rider = inputs.matrix(blocks.DEVICE, False, rider_rows, depth) if rider_rows else None
    cases = shards.stock_projections(make, rows, depth)
    weights = matrix_of(cases[0])
    gain = inputs.activations(blocks.DEVICE, 2048, std=0.1)

    def behind_norm(x: torch.Tensor, other: torch.Tensor, run: Any, layer: Any, *rest: Any) -> Any:
        add_norm(other[0], other[1], gain, 1e-6)
        return run(x, layer, *rest)

    def without(x: torch.Tensor, layer: Any) -> Results:
        if len(x) <= most_tokens(weights) and shapes.is_ours(x.device, shape_name(weights), len(x)):
            return linear(x, matrix_of(layer), rider)
        return [layer(x)[0], *(linear(x, rider) if rider else ())]

    def wide(x: torch.Tensor, layer: Any, settings: Settings) -> Results:
        return wide_linear.wide_linear(x, matrix_of(layer), rider, settings=settings)

    every = inputs.activations(blocks.DEVICE, max(batches), weights.depth)
    expected = torch.cat([linear_reference(every, part) for part in (weights, rider) if part], -1)
    for tokens in batches:
        given = every[:tokens], inputs.activations(blocks.DEVICE, 2, tokens, len(gain))
        sides = (functools.partial(behind_norm, *given, side) for side in (without, wide))
        row = _race(cases, *sides, expected[:tokens], _starts(weights, tokens))
        yield {"shape": wide_linear.shape_name(weights), "tokens": tokens, **row}


def _starts(weights: Matrix, tokens: int) -> list[Settings]:
    """With half the stages, two blocks share a multiprocessor, which may change the best cut."""
    cuts = wide_linear.candidates(weights, tokens)[:_CUTS]
    halved = (dataclasses.replace(cut, wide_stages=max(cut.wide_stages // 2, 2)) for cut in cuts)
    return [*cuts, *itertools.islice(halved, _CUTS // 2)]


def _time(cases: Sequence[Any], run: Callable[..., Results], *rest: Any) -> float:
    return graph_microseconds(lambda: [len(run(case, *rest)) for case in cases], 5) / len(cases)


def _race(
    cases: Sequence[Any],
    without: Callable[[Any], Results],
    wide: Callable[[Any, Settings], Results],
    expected: torch.Tensor,
    starts: Sequence[Settings],
) -> Row:
    """Settings cannot win if a row of the first case is over a rounding from `expected`."""
    times: dict[Settings, float] = {}

    def errors(results: Results) -> torch.Tensor:
        return (torch.cat(list(results), -1) - expected).norm(dim=-1) / expected.norm(dim=-1)

    def measure(settings: Settings) -> float:
        is_right = errors(wide(cases[0], settings)).max() <= _ROUNDING
        times[settings] = _time(cases, wide, settings) if is_right else math.inf
        return times[settings]

    best, least = contest.improve(measure, starts, _CHOICES)
    # Timed again, because the least of many timings is lower than the next one will be.
    without_us, wide_us = or_nan(lambda: _time(cases, without)), _time(cases, wide, best)
    torch.cuda.empty_cache()  # Each graph has left a pool behind, which no capture can reclaim.
    return {
        "without_us": without_us,
        "untuned_us": times.get(starts[0], math.inf),
        "wide_us": wide_us,
        "ratio": without_us / wide_us,
        "without_error": or_nan(lambda: float(errors(without(cases[0])).median())),
        "wide_error": float(errors(wide(cases[0], best)).median()),
        "wrong": sum(map(math.isinf, times.values())),
        "taken": math.isfinite(least) and without_us >= _MARGIN * wide_us,
        "settings": contest.changed(best),
        "sweep": [contest.changed(settings) | {"us": time} for settings, time in times.items()],
    }
