"""Our kernels for a dense model's MLP: gate, up and the activation in one launch, then down."""

from typing import Any

import torch

from vllm_graft.adapters import linear
from vllm_graft.adapters.dispatch import offer_calls
from vllm_graft.adapters.graft import Symbol, note_launch
from vllm_graft.kernels import shapes
from vllm_graft.kernels.library import Unsupported, is_token_rows
from vllm_graft.kernels.linear.launcher import check_gated, gated_linear, shape_name

KERNEL = "the MLP kernel"
BATCHES = f"for up to {linear.UNTIMED_TOKENS} tokens"

_MLP = Symbol(
    "vllm.model_executor.models.qwen3_moe:Qwen3MoeMLP",
    wraps="forward",
    uses="__init__ down_proj expert_gate gate_up_proj",  # It is built only with SiLU.
    since="0.36.0",
)


def is_meant_for(config: Any) -> bool:
    is_dense = not getattr(config.model_config.hf_text_config, "num_experts", 0)
    return is_dense and _MLP.is_required


def covers(name: str, layer: Any) -> bool:
    return _MLP.is_required and _MLP.is_type_of(layer) and layer.expert_gate is None


def bind(mlp: Any, config: Any) -> str:
    linear.check_back_end(config)
    weights = linear.matrix_of(mlp.gate_up_proj)
    try:
        check_gated(weights)
    except Unsupported as reason:
        return f"for no batch: {reason}"  # As with attention, `require` does not object.
    linear.offer_product(mlp.down_proj)
    mlp.down_proj.graft_tokens = linear.most_tokens(linear.matrix_of(mlp.down_proj), is_in_mlp=True)
    mlp.gate_up_proj.requires_unquantized_input = True  # Or the norm might emit FP8.
    offer_calls(_MLP, "forward")
    mlp.graft_kernel = _forward
    mlp.graft_tokens = most = linear.most_tokens(weights, is_in_mlp=True, is_gated=True)
    name = shape_name(weights, is_gated=True)
    return shapes.describe(weights.values.device, name, most) or f"for up to {most} tokens"


def _forward(mlp: Any, x: torch.Tensor) -> torch.Tensor | None:
    weights = linear.matrix_of(mlp.gate_up_proj)
    if not (
        is_token_rows(x, weights.depth)
        and len(x) <= mlp.graft_tokens
        and shapes.is_ours(x.device, shape_name(weights, is_gated=True), len(x))
    ):
        return None
    activations = gated_linear(x, weights)
    note_launch(KERNEL, mlp)
    return mlp.down_proj(activations)[0]  # The layer keeps the tensor-parallel reduction.
