"""Gives the projections that `linear` has bound to the wide kernel, for the batches it wins."""

from typing import Any

from vllm_graft.adapters import linear
from vllm_graft.kernels import shapes
from vllm_graft.kernels.linear import wide

KERNEL = linear.WIDE
BATCHES = "for the batches at which it was timed faster"


def is_meant_for(config: Any) -> bool:
    return False  # Where it finds no layer, `linear` has said why.


def covers(name: str, layer: Any) -> bool:
    return linear.is_bound_projection(layer) and bool(_spans(layer))


def bind(layer: Any, config: Any) -> str:
    layer.graft_wide = True
    spans = (f"{first}" + f" to {last}" * (last > first) for first, last in _spans(layer))
    return f"for {', '.join(spans)} tokens"


def _spans(layer: Any) -> list[tuple[int, int]]:
    return shapes.spans_won(layer.weight.device, wide.shape_name(linear.matrix_of(layer)))
