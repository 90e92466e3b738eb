"""Saves a small batch three launches in each layer: both norms, and the choice of experts.

A norm launches nothing and returns empty tensors. It leaves its work with the layer that reads
them first, whose linear kernel fills them on its way.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from vllm_graft.adapters import linear, moe, norm, trials
from vllm_graft.adapters.graft import Symbol
from vllm_graft.kernels.library import require
from vllm_graft.kernels.norm.launcher import FoldedNorm

KERNEL = norm.FOLDED
BATCHES = "for up to 4 tokens of 8,192 values in all"

# Between a norm and the layer that is left its work, these read no activation.
_LAYER = Symbol(
    "vllm.models.qwen3_5.nvidia.model:Qwen3_5DecoderLayer",
    uses="forward input_layernorm linear_attn mlp post_attention_layernorm self_attn "
    "use_attn_reduce_scatter_for_moe",
    since="0.23",
)
_MOE_BLOCK = Symbol(
    "vllm.model_executor.models.qwen3_next:Qwen3NextSparseMoeBlock",
    uses="experts forward replicate_shared_expert",
    since="0.23",
)
_READS = (
    Symbol(
        "vllm.model_executor.models.qwen3_next:Qwen3NextAttention",
        uses="forward qkv_proj",
        since="0.23",
    ),
)


def is_meant_for(config: Any) -> bool:
    return False  # Another model's layers keep their launches, and nothing is left to stock.


def covers(name: str, layer: Any) -> bool:
    return trials.is_on("folded-stages") and _LAYER.is_type_of(layer)


def bind(layer: Any, config: Any) -> None:
    require(not layer.use_attn_reduce_scatter_for_moe, "tokens are exchanged between ranks")
    require(_is_bound(layer.input_layernorm), f"{norm.KERNEL} does not run")
    if hasattr(layer, "self_attn"):
        _fold(layer, layer.input_layernorm, layer.self_attn.qkv_proj, linear.takes)
    elif hasattr(layer.linear_attn, "graft_prefill_limit"):  # No small batch goes to stock code.
        _fold(layer, layer.input_layernorm, layer.linear_attn.in_proj_qkvz, linear.takes)
    block = layer.mlp
    is_plain = _MOE_BLOCK.is_type_of(block) and not block.replicate_shared_expert
    if is_plain and getattr(block.experts, "graft_kernel", None) is moe.forward:
        _fold(layer, layer.post_attention_layernorm, block.experts, _moe_takes)


def _is_bound(layer: Any) -> bool:
    return getattr(layer, "graft_kernel", None) is not None


def _moe_takes(runner: Any, x: torch.Tensor) -> bool:
    return moe.takes(moe.weights_of(runner), len(x))


def _fold(layer: Any, own: Any, reader: Any, takes: Callable[[Any, torch.Tensor], bool]) -> None:
    """Binding has just given `own` the norm kernel, which keeps the other batches."""
    own.graft_kernel = functools.partial(_leave_to, reader, takes, own.graft_kernel, layer)


def _leave_to(
    reader: Any,
    takes: Callable[[Any, torch.Tensor], bool],
    unfolded: Callable[..., Any],
    layer: Any,
    own: Any,
    x: torch.Tensor,
    residual: torch.Tensor | None = None,
) -> Any:
    if residual is None or not (FoldedNorm.takes(x, residual) and takes(reader, x)):
        return unfolded(own, x, residual)
    folded = FoldedNorm(x, residual, own.weight, own.variance_epsilon)
    norm.leave_with(reader, folded, layer)
    return folded.out, folded.sum
