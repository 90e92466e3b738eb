"""Keeps stock's warm-up from compiling kernels that no batch reaches where ours are bound."""

from typing import Any

import torch


def extend(stock: dict[str, Any]) -> None:
    router_shapes = stock["_ll_bf16_router_shapes_from_model"]

    def shapes_of_stock_routers(model: torch.nn.Module) -> Any:
        bound = (layer for layer in model.modules() if getattr(layer, "graft_kernel", None))
        ours = {getattr(layer, "gate", None) for layer in bound}
        leaves = (layer for layer in model.modules() if next(layer.children(), None) is None)
        return router_shapes(torch.nn.ModuleList(leaf for leaf in leaves if leaf not in ours))

    stock["_ll_bf16_router_shapes_from_model"] = shapes_of_stock_routers
