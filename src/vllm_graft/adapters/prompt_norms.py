"""Runs a MoE model's layers so that each norm also does the work on either side of it.

A norm quantises for the projection or the experts that follow it, and sums the results of the
experts before it. Those results pass from one layer to the next, so the loop over layers is ours.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from vllm_graft.adapters import linear, moe
from vllm_graft.adapters.dispatch import offer_calls
from vllm_graft.adapters.graft import Symbol, note_launch
from vllm_graft.kernels.grouped_moe.between_norms import Unsummed, add_norm_experts, supports
from vllm_graft.kernels.norm.launcher import check_norm
from vllm_graft.kernels.norm.quantizing import Norm, Normed, add_norm_into, can_quantize, quantize

KERNEL = "the quantising norm"
BATCHES = f"for over {linear.MAX_TOKENS} tokens"

_MODEL = Symbol(
    "vllm.models.qwen3_5.nvidia.model:Qwen3_5Model",
    wraps="forward",
    uses="aux_hidden_state_layers embed_input_ids layers norm",
    since="0.36.0",
)
_LAYER = Symbol(
    "vllm.models.qwen3_5.nvidia.model:Qwen3_5DecoderLayer",
    uses="forward input_layernorm layer_scale linear_attn mlp post_attention_layernorm self_attn",
    since="0.36.0",
)
_MOE_BLOCK = Symbol(
    "vllm.model_executor.models.qwen3_next:Qwen3NextSparseMoeBlock",
    uses="experts forward replicate_shared_expert",
    since="0.36.0",
)
_QUANTIZED = Symbol(
    "vllm.model_executor.layers.fusion.quant_activation:QuantizedActivation",
    uses="data scale",
    since="0.36.0",
)
_GROUPS_OF_128 = Symbol(
    "vllm.model_executor.layers.quantization.utils.quant_utils:kFp8Dynamic128Sym", since="0.36.0"
)
_DEEP_GEMM = Symbol(
    "vllm.model_executor.kernels.linear:DeepGemmFp8BlockLinearKernel",
    uses="apply_block_scaled_mm use_deep_gemm_e8m0",
    since="0.36.0",
)
# From 32 tokens on, it quantises and calls DeepGEMM as its `fallback` does.
_FLASHINFER_OR_DEEP_GEMM = Symbol(
    "vllm.model_executor.kernels.linear:FlashInferFp8DeepGemmDynamicBlockLinearKernel",
    uses="apply_block_scaled_mm fallback",
    since="0.36.0",
)


def is_meant_for(config: Any) -> bool:
    return False  # Another model keeps its separate launches, which are partly ours.


def covers(name: str, model: Any) -> bool:
    """Whether this rank has every layer, and nothing lies between a block and the next norm."""
    is_known = _MODEL.is_required and _MODEL.is_type_of(model)
    return is_known and all(
        _LAYER.is_type_of(layer)
        and not layer.layer_scale
        and _MOE_BLOCK.is_type_of(layer.mlp)
        and not layer.mlp.replicate_shared_expert
        and getattr(layer.mlp.experts, "graft_kernel", None) is moe.forward
        and moe.is_whole(layer.mlp.experts)
        and supports(moe.weights_of(layer.mlp.experts))
        for layer in model.layers
    )


def bind(model: Any, config: Any) -> None:
    check_norm(model.norm.weight)
    for projection in filter(linear.is_bound_projection, model.modules()):
        projection.graft_deep_gemm = _deep_gemm_of(projection)
        if projection.graft_deep_gemm:
            method = projection.quant_method
            method.graft_kernel = functools.partial(_apply, method.graft_kernel)
    offer_calls(_MODEL, "forward")
    model.graft_kernel = _forward


def _first_projection(layer: Any) -> Any:
    if hasattr(layer, "linear_attn"):
        return layer.linear_attn.in_proj_qkvz
    return layer.self_attn.qkv_proj


def _deep_gemm_of(projection: Any) -> Any:
    """The projection's back end, if it would quantise as our norms do."""
    if linear.is_unquantized(projection):
        return None
    backend, _ = linear.block_fp8(projection)
    if _FLASHINFER_OR_DEEP_GEMM.is_type_of(backend):
        backend = backend.fallback
    return backend if _DEEP_GEMM.is_type_of(backend) and not backend.use_deep_gemm_e8m0 else None


def _is_deep_gemms(projection: Any, x: torch.Tensor) -> bool:
    has_it = getattr(projection, "graft_deep_gemm", None) is not None
    return has_it and len(x) > linear.MAX_TOKENS and not linear.takes(projection, x)


def _apply(small: Callable[..., Any], method: Any, layer: Any, x: Any, bias: Any = None) -> Any:
    """vLLM's own way for a quantised input is closed to DeepGEMM."""
    if _QUANTIZED.is_type_of(x):
        values, scales = x.data, x.scale
    elif bias is None and _is_deep_gemms(layer, x) and can_quantize(x):
        values, scales = quantize(x)
    else:
        return small(method, layer, x, bias)
    weights, deep_gemm = linear.matrix_of(layer), layer.graft_deep_gemm
    return deep_gemm.apply_block_scaled_mm(values, weights.values, scales, weights.scales)


def _forward(
    model: Any,
    input_ids: torch.Tensor | None,
    positions: torch.Tensor,
    intermediate_tensors: Any = None,
    inputs_embeds: torch.Tensor | None = None,
) -> torch.Tensor | None:
    # A drafter that reads the layers' outputs needs them summed.
    if positions.shape[-1] <= linear.MAX_TOKENS or model.aux_hidden_state_layers:
        return None
    embedded = model.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
    residual, block = embedded.contiguous(), None
    for layer in model.layers:
        block = _experts(layer, _attend(layer, block, residual, positions), residual)
        note_launch(KERNEL, layer)
    out = torch.empty_like(residual)
    _add_norm(Normed(out), block, residual, model.norm)
    return out


def _attend(layer: Any, block: Any, residual: torch.Tensor, positions: torch.Tensor) -> Any:
    """`block` is the output of the layer before, if there is one."""
    projection, is_gated_delta = _first_projection(layer), hasattr(layer, "linear_attn")
    if block is None:
        normed = Normed(layer.input_layernorm(residual))
    else:
        fp8 = _is_deep_gemms(projection, residual)
        normed = Normed.empty(residual, bf16=is_gated_delta or not fp8, fp8=fp8)
        _add_norm(normed, block, residual, layer.input_layernorm)
    quantized = None
    if normed.values is not None:
        quantized = _QUANTIZED(
            normed.values, normed.scales, residual.dtype, residual.shape, _GROUPS_OF_128.value
        )
    if is_gated_delta:  # Its b and a are projected from BF16.
        return layer.linear_attn.forward_cuda(normed.rows, qkvz_input=quantized)
    return layer.self_attn(hidden_states=quantized or normed.rows, positions=positions)


def _experts(layer: Any, x: torch.Tensor, residual: torch.Tensor) -> Any:
    runner, norm, tokens = layer.mlp.experts, layer.post_attention_layernorm, len(x)
    weights = moe.weights_of(runner)
    if not (moe.takes(weights, tokens) and moe.is_grouped(weights, tokens)):
        return layer.mlp(norm(x, residual)[0])
    is_padding = moe.PADDING_MASK(tokens)
    results = add_norm_experts(x, residual, _norm_of(norm), weights, is_padding=is_padding)
    note_launch(moe.KERNEL, runner)
    return results


def _add_norm(out: Normed, block: Any, residual: torch.Tensor, norm: Any) -> None:
    if isinstance(block, Unsummed):
        block.add_norm_into(out, residual, _norm_of(norm))
    else:
        add_norm_into(out, block, residual, _norm_of(norm))


def _norm_of(layer: Any) -> Norm:
    return Norm(layer.weight, layer.variance_epsilon)
