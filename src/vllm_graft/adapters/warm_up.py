"""Keeps stock's warm-up from compiling kernels that no batch reaches where ours are bound."""

from types import SimpleNamespace
from typing import Any

import torch

from vllm_graft.adapters import moe


def extend(stock: dict[str, Any]) -> None:
    router_shapes = stock["_ll_bf16_router_shapes_from_model"]
    warm_up_deep_gemm = stock["deep_gemm_warmup"]
    router_tokens = max(stock["_LL_BF16_WARMUP_M_RANGE"])

    def shapes_of_stock_routers(model: torch.nn.Module) -> Any:
        return router_shapes(_left_to_stock(model, router_tokens))

    def warm_up_stock_layers(model: torch.nn.Module, max_tokens: int) -> None:
        warm_up_deep_gemm(_left_to_stock(model, max_tokens), max_tokens)

    stock["_ll_bf16_router_shapes_from_model"] = shapes_of_stock_routers
    stock["deep_gemm_warmup"] = warm_up_stock_layers


def _left_to_stock(model: torch.nn.Module, most_tokens: int) -> Any:
    """The model as a warm-up walks it, less the MoE blocks that are ours up to so many tokens."""
    ours = set()
    for name, layer in model.named_modules():
        if moe.covers(name, layer) and getattr(layer, "graft_kernel", None):
            weights = moe.weights_of(layer)
            # Should stock keep a batch in between, it compiles what that needs on first use.
            if moe.takes(weights, 1) and moe.takes(weights, most_tokens):
                ours |= {layer, layer.gate, *layer.shared_experts._layer.modules()}
    return SimpleNamespace(modules=lambda: (part for part in model.modules() if part not in ours))
