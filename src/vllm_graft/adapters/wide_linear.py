"""Gives the projections that `linear` has bound to the wide kernel, for the batches it wins."""

import itertools
from typing import Any

from vllm_graft.adapters import linear
from vllm_graft.kernels.linear import wide

KERNEL = linear.WIDE
BATCHES = "for the batches at which it was timed faster"


def is_meant_for(config: Any) -> bool:
    return False  # Where it finds no layer, `linear` has said why.


def covers(name: str, layer: Any) -> bool:
    return linear.is_bound_projection(layer) and bool(_runs(layer))


def bind(layer: Any, config: Any) -> str:
    layer.graft_wide = True
    spans = (f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in _runs(layer))
    return f"for {', '.join(spans)} tokens"


def _runs(layer: Any) -> list[list[int]]:
    """The batches that it takes, in runs of neighbours."""
    weights, batches = linear.matrix_of(layer), range(1, wide.MAX_TOKENS + 1)
    runs = itertools.groupby(batches, lambda n: wide.settings_if_ours(weights, n) is not None)
    return [list(run) for is_ours, run in runs if is_ours]
