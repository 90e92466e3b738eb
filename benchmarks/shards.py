"""Times each large layer of a model's tensor-parallel shard against stock's, and tunes ours."""

import functools
import itertools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks import blocks, tune
from benchmarks.contest import contest
from benchmarks.models import EXPERTS, WIDTHS, Sizes
from scripts.harness import inputs
from vllm_graft.kernels.gated_delta.layer import HEAD
from vllm_graft.kernels.linear import launcher as linear
from vllm_graft.kernels.moe import launcher as small_batch
from vllm_graft.kernels.settings import Settings, tuned

Row = dict[str, Any]

TOKENS = (1, 2, 4, 8, 16, 32, 64, 128, 129, 512, 2048, 8192)
_MARGIN = 1.03  # Hosts differ by as much.
_L2_OVERFLOW = 128 << 20
_LEAST_CALLS = 8  # In a graph, or its own launch would count for too much.
# A depth of 5,120 leaves every third stage half empty, so that more must be in flight.
_TALL_CHOICES = {"tall_stages": (2, 3, 4, 6), "tall_blocks": (1, 2, 3, 6, 30)}
_BLOCK_CALLS = 16  # Each has tokens of its own, and so reads other experts.


def shard_layers(sizes: Sizes, ranks: int) -> list[tuple[Any, ...]]:
    """Each layer as its measuring function and that one's sizes."""

    def share(name: str) -> int:
        return sizes[name] // ranks

    hidden, head = sizes["hidden_size"], sizes["head_dim"]
    keys, values = (share(f"linear_num_{kind}_heads") * HEAD for kind in ("key", "value"))
    queries = share("num_attention_heads") * head
    pairs = max(sizes["num_key_value_heads"] // ranks, 1) * head
    first, qkv = (2 * (keys + values), hidden), 2 * (queries + pairs)  # Each query has a gate.
    shapes = first, (hidden, values), (qkv, hidden), (hidden, queries)
    rider = 2 * share("linear_num_value_heads")  # Gated delta's b and a.
    # The table has one entry for a shape, whichever layers have it.
    layers: list[tuple[Any, ...]] = [(_projection, *s, rider * (s == first)) for s in shapes]
    if sizes.get("num_experts"):
        widths = (share(name) for name in WIDTHS)
        return [*layers, (_block, hidden, *(sizes[name] for name in EXPERTS), *widths)]
    width = share("intermediate_size")
    return [*layers, (_gated, 2 * width, hidden, 0), (_projection, hidden, width, 0)]


def projection_shapes(sizes: Sizes, ranks: int) -> list[tuple[int, int, int]]:
    """Of each plain projection: its rows, its depth, and the BF16 rows that ride along with it."""
    layers = shard_layers(sizes, ranks)
    return list(dict.fromkeys(layer[1:] for layer in layers if layer[0] is _projection))


def stock_projections(make: Callable[..., Any], rows: int, depth: int) -> list[Any]:
    """Enough of vLLM's own layers to overflow L2. `make` is from `blocks.stock_builder`."""
    from vllm.model_executor.layers.linear import ReplicatedLinear

    def build(config: Any, name: str) -> Any:
        options = {"quant_config": config.quant_config, "prefix": f"{name}.up_proj"}
        return ReplicatedLinear(depth, rows, bias=False, **options)

    layers = [layer.mlp for layer in make(build, copies_of(rows * depth))]
    return list(itertools.islice(itertools.cycle(layers), max(len(layers), _LEAST_CALLS)))


def copies_of(size: int) -> int:
    return min(max(_L2_OVERFLOW // size, 2), 64)


def measure_layer(layer: tuple[Any, ...], is_fp8: bool, batches: Sequence[int]) -> list[Row]:
    measure, *sizes = layer
    with tempfile.TemporaryDirectory() as folder:
        return list(measure(Path(folder), is_fp8, batches, *sizes))


def _projection(
    folder: Path,
    is_fp8: bool,
    batches: Sequence[int],
    rows: int,
    depth: int,
    rider_rows: int,
    gated: bool = False,
) -> Iterator[Row]:
    from vllm.model_executor.layers.activation import SiluAndMul

    from vllm_graft.adapters.linear import MAX_TOKENS, matrix_of

    rider = inputs.matrix(blocks.DEVICE, False, rider_rows, depth) if rider_rows else None

    def stock(x: Any, layer: Any) -> Any:
        product = activate(layer(x)[0])
        if rider:
            linear.linear(x, rider)  # Beside stock's product, it takes a launch of its own.
        return product

    def ours(x: Any, layer: Any, settings: Settings) -> Any:
        if gated:
            return linear.gated_linear(x, matrix_of(layer), settings)
        return linear.linear(x, matrix_of(layer), rider, settings=settings)[0]

    with blocks.stock_builder(folder, is_fp8, {}) as make:
        layers = stock_projections(make, rows, depth)
        activate: Callable[[Any], Any] = SiluAndMul() if gated else lambda y: y
        weights, method = matrix_of(layers[0]), layers[0].quant_method
        kind = "tall" if rows > linear.TALL_ROWS else "short"
        choices = {name: tune.CHOICES[name] for name in tune.CHOICES if name.startswith(kind)}
        choices |= _TALL_CHOICES if kind == "tall" else {}
        for tokens in (tokens for tokens in batches if tokens <= MAX_TOKENS):
            x = inputs.activations(blocks.DEVICE, tokens, depth)
            start = linear.default_settings(weights, tokens, gated)
            # Blocks that share a multiprocessor even out tiles that do not divide among those.
            shared = replace(start, tall_blocks=3, tall_stages=2, tall_alone=False)
            sides = functools.partial(stock, x), functools.partial(ours, x)
            yield {
                "shape": linear.shape_name(weights, gated),
                "tokens": tokens,
                "stock": type(getattr(method, "fp8_linear", method)).__name__,
                **contest(layers, *sides, (start, shared), choices, _MARGIN),
            }


_gated = functools.partial(_projection, gated=True)


def _block(folder: Path, is_fp8: bool, batches: Sequence[int], *sizes: int) -> Iterator[Row]:
    from vllm_graft.adapters import moe
    from vllm_graft.kernels.grouped_moe.launcher import grouped_moe, is_chosen, supports

    def ours(x: Any, settings: Settings) -> Any:
        if is_chosen(weights, len(x), settings):
            return grouped_moe(x, weights)
        return small_batch.moe(x, weights, settings=settings)

    if not is_fp8:
        return  # `takeover` decides on BF16 experts.
    fields = dict(zip(("hidden_size", *EXPERTS, *WIDTHS), sizes, strict=True))
    with blocks.stock_blocks(folder, is_fp8, **fields) as model:
        block = model[0].mlp
        weights = moe.weights_of(block.experts)
        for tokens in batches:
            is_small = tokens <= small_batch.MAX_TOKENS
            if not (is_small or supports(weights)):
                continue
            calls = _BLOCK_CALLS if is_small else 2
            cases = inputs.activations(blocks.DEVICE, calls, tokens, weights.up.depth).unbind()
            start = tuned(blocks.DEVICE, is_fp8, tokens) if is_small else Settings()
            choices = tune.BLOCK_CHOICES if is_small and not start.grouped else {}
            yield {
                "shape": small_batch.block_name(weights),
                "tokens": tokens,
                "stock": block.experts.routed_experts.quant_method.fp8_backend.name,
                **contest(cases, block, ours, [start], choices, _MARGIN),
            }
