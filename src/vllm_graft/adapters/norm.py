"""Our norm kernel in front of each block, where it keeps the chain of overlapped launches going."""

from typing import Any

import torch

from vllm_graft.adapters.dispatch import offer_calls
from vllm_graft.adapters.graft import Symbol, note_launch
from vllm_graft.kernels.norm.launcher import add_norm, check_norm

KERNEL = "the norm kernel"
MAX_TOKENS = 128
BATCHES = f"for up to {MAX_TOKENS} tokens"

_BEFORE_BLOCKS = ("input_layernorm", "post_attention_layernorm")
_NORM = Symbol(
    "vllm.models.qwen3_5.nvidia.model:Qwen3_5RMSNorm",
    wraps="forward",
    uses="forward_fused variance_epsilon weight",
    since="0.23",
)
_GEMMA_NORM = Symbol(
    "vllm.model_executor.layers.layernorm:GemmaRMSNorm",
    wraps="forward",
    uses="forward_native variance_epsilon weight",
    since="0.36.0",
)


def is_meant_for(config: Any) -> bool:
    """Hyper-connections take the place of the residual and its norms."""
    return not hasattr(config.model_config.hf_text_config, "hc_count")


def covers(name: str, layer: Any) -> bool:
    return name.endswith(_BEFORE_BLOCKS) and (
        _NORM.is_type_of(layer) or (_GEMMA_NORM.is_required and _GEMMA_NORM.is_type_of(layer))
    )


def bind(layer: Any, config: Any) -> None:
    if _NORM.is_type_of(layer):
        offer_norm(_NORM, layer)
    else:
        offer_norm(_GEMMA_NORM, layer)
        layer.graft_kernel = _forward_keeping_residual


def offer_norm(stock_class: Symbol, layer: Any) -> None:
    check_norm(layer.weight)
    offer_calls(stock_class, "forward")
    layer.graft_kernel = _forward


def _forward(
    layer: Any, x: torch.Tensor, residual: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor] | None:
    if residual is None or x.dim() != 2 or not 0 < len(x) <= MAX_TOKENS:
        return None
    if not (x.is_contiguous() and residual.is_contiguous()):
        return None
    normed = add_norm(x, residual, layer.weight, layer.variance_epsilon)
    note_launch(KERNEL, layer)
    return normed, residual


def _forward_keeping_residual(
    layer: Any, x: torch.Tensor, residual: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """This class's callers may still hold the old residual, so the sum overwrites x."""
    return None if residual is None else _forward(layer, residual, x)
