"""Lets a stock class hand calls to our kernel, in the layers that are bound to one."""

import functools
from typing import Any

import torch


def offer_calls(stock_class: Any, method: str) -> None:
    """A layer's `graft_kernel`, if it has one, sees each call first. None sends it on to stock.

    torch.compile traces stock code alone: its graph serves every batch size, and is cached.
    """
    stock_method = getattr(stock_class, method)

    @functools.wraps(stock_method)
    def ours_or_stock(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return stock_method(layer, *args, **kwargs)
        result = layer.graft_kernel and layer.graft_kernel(layer, *args, **kwargs)
        return stock_method(layer, *args, **kwargs) if result is None else result

    if "graft_kernel" not in vars(stock_class):
        stock_class.graft_kernel = None
        setattr(stock_class, method, ours_or_stock)
