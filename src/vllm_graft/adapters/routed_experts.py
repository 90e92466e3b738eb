"""Our MoE kernels for the routed experts alone, where they cannot have the whole block.

vLLM keeps the router, the exchange of tokens, the shared expert and every reduction. Ours take the
place of its expert kernel, after it has reserved that kernel's workspace: a batch that is left to
stock later must find it there.
"""

import functools
from typing import Any

import torch

from vllm_graft.adapters import moe
from vllm_graft.adapters.dispatch import offer_calls
from vllm_graft.adapters.graft import Symbol, note_launch
from vllm_graft.kernels import shapes
from vllm_graft.kernels.library import require
from vllm_graft.kernels.routed.launcher import most_tokens, routed_experts, shape_name
from vllm_graft.kernels.routed.weights import RoutedTokens, RoutedWeights

KERNEL = moe.KERNEL
BATCHES = "for every batch"

_MODULAR = Symbol(
    "vllm.model_executor.layers.fused_moe.modular_kernel:FusedMoEKernelModularImpl",
    uses="_fused_experts fused_experts",
    since="0.36.0",
)
_ALREADY_SUMMED = Symbol(
    "vllm.model_executor.layers.fused_moe.topk_weight_and_reduce:TopKWeightAndReduceNoOP"
)
_ACTIVATION = Symbol(
    "vllm.model_executor.layers.fused_moe.activation:MoEActivation", uses="SILU", since="0.36.0"
)
_READS = (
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
    impl = layer.quant_method.moe_kernel.impl
    require(
        _MODULAR.is_type_of(impl)
        and _ALREADY_SUMMED.is_type_of(impl.fused_experts.finalize_weight_and_reduce_impl()),
        "the expert kernel does not give one row for each token",
    )
    name = shape_name(weights, gets_all_tokens=not parallel.use_deepep_ht_kernels)
    offer_calls(type(impl.fused_experts), "apply")
    impl.fused_experts.graft_kernel = functools.partial(_apply, runner, name)
    layer.graft_reads_weights = True
    most = most_tokens(weights)
    batches = shapes.describe(weights.up.values.device, name, most)
    return f"{batches or (f'for up to {most} tokens' if most else BATCHES)} (routed experts only)"


def weights_of(layer: Any) -> RoutedWeights:
    """Looked up at each use, because vLLM may reload them."""
    return RoutedWeights(top_k=layer.top_k, **moe.routed_fields(layer))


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
