"""Our MoE kernels for the routed experts alone, where they cannot have the whole block.

vLLM keeps the choice of experts, the exchange of tokens and every reduction. Ours take the place of
its expert kernel, after it has reserved that kernel's workspace: a batch that is left to stock
later must find it there.

In a small batch, our linear kernel also computes the router's logits and the shared expert. Stock
rounds those logits to BF16 and that expert's inputs to FP8, which the whole block's kernels do not.
"""

import contextlib
import functools
from typing import Any

import torch

from vllm_graft.adapters import linear, moe
from vllm_graft.adapters.dispatch import offer_calls
from vllm_graft.adapters.graft import Symbol, note_launch
from vllm_graft.kernels import shapes
from vllm_graft.kernels.library import Unsupported, is_token_rows, require
from vllm_graft.kernels.linear import launcher as products
from vllm_graft.kernels.moe.launcher import MAX_TOKENS
from vllm_graft.kernels.routed.launcher import most_tokens, routed_experts, shape_name
from vllm_graft.kernels.routed.weights import RoutedTokens, RoutedWeights

KERNEL = moe.KERNEL
BATCHES = "for every batch"

_ALREADY_SUMMED = Symbol(
    "vllm.model_executor.layers.fused_moe.topk_weight_and_reduce:TopKWeightAndReduceNoOP"
)
_ACTIVATION = Symbol(
    "vllm.model_executor.layers.fused_moe.activation:MoEActivation", uses="SILU", since="0.36.0"
)
_ROUTER = Symbol(
    "vllm.model_executor.layers.fused_moe.router.gate_linear:GateLinear",
    wraps="forward",
    since="0.36.0",
)
_SHARED_EXPERT = Symbol(
    "vllm.model_executor.models.qwen3_moe:Qwen3MoeMLP",
    wraps="forward",
    uses="__init__ down_proj expert_gate gate_up_proj",  # It is built only with SiLU.
    since="0.36.0",
)
_READS = (
    Symbol("vllm.model_executor.layers.linear:RowParallelLinear", uses="reduce_results"),
    Symbol(
        "vllm.model_executor.layers.fused_moe.modular_kernel:FusedMoEExpertsModular",
        uses="apply finalize_weight_and_reduce_impl",
        since="0.36.0",
    ),
    Symbol(
        "vllm.model_executor.layers.fused_moe.modular_kernel:FusedMoEKernel",
        uses="impl",
        since="0.36.0",
    ),
    Symbol(
        "vllm.model_executor.layers.fused_moe.fused_moe_method_base:FusedMoEMethodBase",
        uses="moe_kernel",
        since="0.36.0",
    ),
    Symbol(
        "vllm.model_executor.layers.fused_moe.routed_experts:RoutedExperts",
        uses="activation apply_router_weight_on_input swiglu_limit top_k",
        since="0.36.0",
    ),
    Symbol(
        "vllm.model_executor.layers.fused_moe.config:FusedMoEConfig",
        uses="has_bias",
        since="0.36.0",
    ),
    Symbol(
        "vllm.model_executor.layers.fused_moe.config:FusedMoEParallelConfig",
        uses="all2all_backend use_ag_rs_all2all_kernels use_all2all_kernels use_deepep_ht_kernels",
        since="0.36.0",
    ),
)


def is_meant_for(config: Any) -> bool:
    return False  # `moe` says so if neither adapter finds a block.


def covers(name: str, layer: Any) -> bool:
    return moe.is_for_routed_experts(layer)


def bind(runner: Any, config: Any) -> str:
    moe.check_experts(runner, config)
    parallel, layer = runner.moe_config.moe_parallel_config, runner.routed_experts
    require(
        not parallel.use_all2all_kernels
        or parallel.use_ag_rs_all2all_kernels
        or parallel.use_deepep_ht_kernels,
        f"tokens are exchanged by {parallel.all2all_backend}",
    )
    weights = weights_of(layer)
    require(
        layer.activation == _ACTIVATION.value.SILU
        and layer.swiglu_limit is None
        and not runner.moe_config.has_bias
        and not layer.apply_router_weight_on_input,
        "the experts are not plain gated MLPs",
    )
    require(layer.quant_method.moe_kernel is not None, "the experts have no kernel to replace")
    impl = layer.quant_method.moe_kernel.impl
    require(
        moe.MODULAR.is_type_of(impl)
        and _ALREADY_SUMMED.is_type_of(impl.fused_experts.finalize_weight_and_reduce_impl()),
        "the expert kernel does not give one row for each token",
    )
    name = shape_name(weights, not parallel.use_deepep_ht_kernels, rival_of(layer))
    if moe.is_flashinfers(weights) and not shapes.is_timed(weights.up.values.device, name):
        return "for no batch: FlashInfer keeps BF16 experts that have not been timed against it"
    offer_calls(type(impl.fused_experts), "apply")
    impl.fused_experts.graft_kernel = functools.partial(_apply, runner, name)
    layer.graft_reads_weights = True
    for bind_part in (_bind_router, _bind_shared_expert):
        with contextlib.suppress(Unsupported):  # If the part is large, `left_to_stock` names it.
            linear.check_back_end(config)
            bind_part(runner)
    most = most_tokens(weights)
    batches = shapes.describe(weights.up.values.device, name, most)
    return f"{batches or (f'for up to {most} tokens' if most else BATCHES)} (routed experts only)"


def _bind_router(runner: Any) -> None:
    router = runner.gate
    require(_ROUTER.is_type_of(router) and router.return_bias, "the router is of another kind")
    linear.matrix_of(router)
    offer_calls(_ROUTER, "forward")
    router.graft_kernel = _router_logits


def _bind_shared_expert(runner: Any) -> None:
    mlp: Any = None if runner.shared_experts is None else runner.shared_experts._layer
    require(
        _SHARED_EXPERT.is_type_of(mlp)
        and mlp.expert_gate is not None
        and not mlp.down_proj.reduce_results,
        "the shared expert is of another kind",
    )
    products.check_gated(linear.matrix_of(mlp.gate_up_proj))
    linear.matrix_of(mlp.down_proj)
    offer_calls(_SHARED_EXPERT, "forward")
    mlp.graft_kernel = _shared_expert


def rival_of(layer: Any) -> str:
    """The class of stock's expert kernel."""
    return type(layer.quant_method.moe_kernel.impl.fused_experts).__name__


def weights_of(layer: Any) -> RoutedWeights:
    """Looked up at each use, because vLLM may reload them."""
    return RoutedWeights(top_k=layer.top_k, **moe.routed_fields(layer))


def _router_logits(router: Any, x: torch.Tensor) -> tuple[torch.Tensor, None] | None:
    weights = linear.matrix_of(router)
    if not is_token_rows(x, weights.depth) or len(x) > MAX_TOKENS:
        return None
    return products.linear(x, weights, dtype=torch.float32)[0], None


def _shared_expert(mlp: Any, x: torch.Tensor) -> torch.Tensor | None:
    up, down = linear.matrix_of(mlp.gate_up_proj), linear.matrix_of(mlp.down_proj)
    if not is_token_rows(x, up.depth) or len(x) > MAX_TOKENS:
        return None
    (out,) = products.linear(products.gated_linear(x, up), down)
    return out.mul_(mlp.expert_gate(x)[0].sigmoid())


def _apply(
    runner: Any,
    name: str,
    _stock_experts: Any,
    *,
    output: torch.Tensor,
    hidden_states: torch.Tensor,
    a1q_scale: torch.Tensor | None,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    **_: Any,
) -> torch.Tensor | None:
    weights, count = weights_of(runner.routed_experts), len(hidden_states)
    if count > (most_tokens(weights) or count) or not shapes.is_ours(output.device, name, count):
        return None
    scales = None if a1q_scale is None else a1q_scale.contiguous()
    tokens = RoutedTokens(hidden_states, scales, topk_ids.contiguous(), topk_weights.contiguous())
    routed_experts(tokens, weights, output, shapes.settings_of(output.device, name, count))
    note_launch(KERNEL, runner)
    return output
