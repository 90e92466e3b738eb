"""Keeps stock's warm-up from compiling kernels that no batch reaches where ours are bound."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from vllm_graft.adapters import moe
from vllm_graft.adapters.graft import Symbol

_WARM_UP = Symbol(
    "vllm.model_executor.warmup.kernel_warmup",
    wraps="_ll_bf16_router_shapes_from_model deep_gemm_warmup",
    uses="_LL_BF16_WARMUP_M_RANGE",
)


def extend(stock: dict[str, Any]) -> None:
    _WARM_UP.wrap(
        _ll_bf16_router_shapes_from_model=_shapes_of_stock_routers,
        deep_gemm_warmup=_warm_up_stock_layers,
    )


def _shapes_of_stock_routers(stock: Callable[..., Any], model: torch.nn.Module) -> Any:
    return stock(_left_to_stock(model, max(_WARM_UP.value._LL_BF16_WARMUP_M_RANGE)))


def _warm_up_stock_layers(
    stock: Callable[..., None], model: torch.nn.Module, max_tokens: int
) -> None:
    stock(_left_to_stock(model, max_tokens), max_tokens)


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
