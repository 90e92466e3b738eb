"""Lets a stock class hand calls to our kernel, in the layers that are bound to one."""

from collections.abc import Callable
from typing import Any

import torch

from vllm_graft.adapters.graft import Symbol, around


def offer_calls(stock_class: Any, method: str) -> None:
    """A layer's `graft_kernel`, if it has one, sees each call first. None sends it on to stock."""
    if isinstance(stock_class, Symbol):
        stock_class.wrap(**{method: _ours_or_stock})
        stock_class = stock_class.value
    else:
        around(stock_class, method, _ours_or_stock)
    stock_class.graft_kernel = None


def _ours_or_stock(stock: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    # torch.compile traces stock code alone: its graph serves every batch size, and is cached.
    if torch.compiler.is_compiling():
        return stock(layer, *args, **kwargs)
    result = layer.graft_kernel and layer.graft_kernel(layer, *args, **kwargs)
    return stock(layer, *args, **kwargs) if result is None else result
