"""Our MoE kernels. They take all of MoERunner.forward but its all-reduce."""

from typing import Any

import torch

from vllm_graft.adapters.dispatch import offer_calls
from vllm_graft.adapters.graft import Symbol, note_launch
from vllm_graft.adapters.linear import matrix_of
from vllm_graft.kernels import shapes
from vllm_graft.kernels.grouped_moe.launcher import grouped_moe, is_chosen, supports
from vllm_graft.kernels.library import is_token_rows, require
from vllm_graft.kernels.matrix import Matrix
from vllm_graft.kernels.moe.launcher import MAX_TOKENS, block_name, default_settings, moe
from vllm_graft.kernels.moe.takeover import shape_name, taken_batches
from vllm_graft.kernels.moe.weights import Experts, MoeWeights

KERNEL = "the MoE kernel"
BATCHES = f"for up to {MAX_TOKENS} tokens"

# The stock back ends whose weights we can read in place, and how each orders up and gate rows.
_LAYOUTS: dict[str, dict[str, Any]] = {
    "TRITON": {},
    "DEEPGEMM": {},
    "FLASHINFER_CUTLASS": {"up_before_gate": True},
    "FLASHINFER_CUTEDSL": {"up_before_gate": True, "interleaved": True},
}

_RUNNER = Symbol(
    "vllm.model_executor.layers.fused_moe.runner.moe_runner:MoERunner",
    wraps="forward",
    uses="_fused_output_is_reduced _maybe_reduce_final_output gate moe_config router "
    "shared_experts",
)
_ROUTER = Symbol(
    "vllm.model_executor.layers.fused_moe.router.fused_topk_router:FusedTopKRouter",
    uses="renormalize scoring_func",
)
_EXPERTS = Symbol(
    "vllm.model_executor.layers.fused_moe.routed_experts:RoutedExperts",
    uses="expert_map quant_method",
    since="0.23",
)
_UNQUANTIZED = Symbol(
    "vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method:UnquantizedFusedMoEMethod",
    uses="create_weights unquantized_backend",
)
_FP8 = Symbol(
    "vllm.model_executor.layers.quantization.fp8:Fp8MoEMethod",
    uses="block_quant create_weights fp8_backend",
)
_COMPRESSED_FP8 = Symbol(
    "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe."
    "compressed_tensors_moe_w8a8_fp8:CompressedTensorsW8A8Fp8MoEMethod",
    uses="block_quant create_weights fp8_backend",
    since="0.36.0",
)
PADDING_MASK = Symbol(
    "vllm.model_executor.layers.fused_moe.router.base_router:get_moe_padding_mask", since="0.23"
)
MODULAR = Symbol(
    "vllm.model_executor.layers.fused_moe.modular_kernel:FusedMoEKernelModularImpl",
    uses="_fused_experts fused_experts",
    since="0.36.0",
)
_READS = (
    Symbol(
        "vllm.model_executor.layers.fused_moe.runner.moe_runner:MoERunner",
        uses="routed_experts",
        since="0.23",
    ),
    Symbol(
        "vllm.model_executor.layers.fused_moe.runner.shared_experts:SharedExperts", uses="_layer"
    ),
    Symbol(
        "vllm.model_executor.layers.fused_moe.config:FusedMoEConfig",
        uses="experts_per_token moe_parallel_config",
    ),
    Symbol(
        "vllm.model_executor.layers.fused_moe.config:FusedMoEParallelConfig",
        uses="dp_size enable_eplb ep_size is_sequence_parallel pcp_size tp_size",
    ),
    Symbol(
        "vllm.model_executor.layers.fused_moe.oracle.fp8:Fp8MoeBackend",
        uses="DEEPGEMM FLASHINFER_CUTLASS TRITON",
    ),
    Symbol(
        "vllm.model_executor.layers.fused_moe.oracle.unquantized:UnquantizedMoeBackend",
        uses="FLASHINFER_CUTLASS TRITON",
    ),
    # These two decide the layouts above.
    Symbol("vllm.model_executor.layers.fused_moe.oracle.fp8:convert_to_fp8_moe_kernel_format"),
    Symbol(
        "vllm.model_executor.layers.fused_moe.oracle.unquantized:"
        "convert_to_unquantized_kernel_format"
    ),
    Symbol("vllm.config.kernel:KernelConfig", uses="moe_backend"),
    Symbol("vllm.config:AuxOutputConfig", uses="enable_return_routed_experts", since="0.23"),
)


def extend(stock: dict[str, Any]) -> None:
    offer_calls(_RUNNER, "forward")


def is_meant_for(config: Any) -> bool:
    return bool(getattr(config.model_config.hf_text_config, "num_experts", 0))


def covers(name: str, layer: Any) -> bool:
    return _RUNNER.is_type_of(layer) and not is_for_routed_experts(layer)


def is_for_routed_experts(layer: Any) -> bool:
    """Whether the block is for the adapter that takes only those."""
    return (
        _RUNNER.is_type_of(layer)
        and MODULAR.is_required
        and (_exchanges_tokens(layer) or layer.shared_experts is None)
    )


def _exchanges_tokens(runner: Any) -> bool:
    parallel = runner.moe_config.moe_parallel_config
    is_alone = parallel.dp_size == parallel.pcp_size == 1 and not parallel.is_sequence_parallel
    return bool(not is_alone or runner._fused_output_is_reduced)


def is_whole(runner: Any) -> bool:
    """Whether this rank has all of the block, so that no all-reduce follows it."""
    parallel = runner.moe_config.moe_parallel_config
    return bool(parallel.tp_size == parallel.ep_size == 1)


def bind(runner: Any, config: Any) -> str:
    check_runner(runner, config)
    require(
        not config.aux_output_config.enable_return_routed_experts, "routed experts are returned"
    )
    check_experts(runner, config)
    batches = check_batches(weights_of(runner))
    offer_calls(_RUNNER, "forward")
    runner.graft_kernel = forward
    return batches


def check_experts(runner: Any, config: Any) -> None:
    """What the routed experts need, with the rest of the block or without it."""
    _check_settings(runner, config)
    require(_EXPERTS.is_type_of(runner.routed_experts), "experts are substituted")


def _check_settings(runner: Any, config: Any) -> None:
    require(config.kernel_config.moe_backend == "auto", "a MoE back end was chosen")
    require(not runner.moe_config.moe_parallel_config.enable_eplb, "expert load balancing is on")


def check_runner(runner: Any, config: Any) -> None:
    """What holds on every release."""
    _check_settings(runner, config)
    require(not _exchanges_tokens(runner), "tokens are exchanged between ranks")
    router = runner.router
    require(
        _ROUTER.is_type_of(router) and router.scoring_func == "softmax" and router.renormalize,
        "routing is not a renormalised softmax top-k",
    )
    require(runner.shared_experts is not None, "the block has no shared expert of its own")


def check_batches(weights: MoeWeights) -> str:
    """Which batches our kernels take, for the log."""
    if not is_flashinfers(weights):
        most = None if supports(weights) else MAX_TOKENS
        timed = shapes.describe(weights.up.values.device, block_name(weights), most)
        return timed or (BATCHES if most else "for every batch")
    runs = [
        f"{first} to {last}" if first < last else str(first)
        for first, last in taken_batches(weights)
    ]
    require(
        bool(runs),
        f"FlashInfer keeps BF16 experts of this shape on this card: {shape_name(weights)}",
    )
    return f"for {', '.join(runs)} tokens; FlashInfer keeps the other batches"


def takes(weights: MoeWeights, tokens: int) -> bool:
    if is_flashinfers(weights):
        return any(first <= tokens <= last for first, last in taken_batches(weights))
    is_supported = tokens <= MAX_TOKENS or supports(weights)
    return is_supported and shapes.is_ours(weights.up.values.device, block_name(weights), tokens)


def is_flashinfers(weights: Experts) -> bool:
    """Whether FlashInfer would run these BF16 experts: only its back ends put up before gate."""
    return weights.up_before_gate and not weights.up.is_fp8


def weights_of(runner: Any) -> MoeWeights:
    return block_weights(runner, runner.routed_experts)


def block_weights(runner: Any, experts: Any) -> MoeWeights:
    """The block's weights, looked up at each use because vLLM may reload them."""
    routed, shared = routed_fields(experts), runner.shared_experts._layer
    return MoeWeights(
        router=matrix_of(runner.gate),
        shared_gate=matrix_of(shared.expert_gate),
        shared_up=matrix_of(shared.gate_up_proj),
        shared_down=matrix_of(shared.down_proj),
        top_k=runner.moe_config.experts_per_token,
        **routed,
    )


def routed_fields(experts: Any) -> dict[str, Any]:
    """The routed experts' matrices, and how they lie."""
    backend, up_scales, down_scales = _backend_and_scales(experts)
    require(backend in _LAYOUTS, f"the {backend} back end has repacked the weights")
    return {
        "up": Matrix(experts.w13_weight, up_scales),
        "down": Matrix(experts.w2_weight, down_scales),
        "expert_map": experts.expert_map,
        **_LAYOUTS[backend],
    }


def _backend_and_scales(experts: Any) -> tuple[str, torch.Tensor | None, torch.Tensor | None]:
    method = experts.quant_method
    if _UNQUANTIZED.is_type_of(method):
        return method.unquantized_backend.name, None, None
    is_compressed = _COMPRESSED_FP8.is_required and _COMPRESSED_FP8.is_type_of(method)
    require(
        (_FP8.is_type_of(method) or is_compressed) and method.block_quant,
        "the weights are neither BF16 nor block FP8",
    )
    if _FP8.is_type_of(method):
        return method.fp8_backend.name, experts.w13_weight_scale_inv, experts.w2_weight_scale_inv
    return method.fp8_backend.name, experts.w13_weight_scale, experts.w2_weight_scale


def forward(
    runner: Any, hidden_states: torch.Tensor, router_logits: torch.Tensor
) -> torch.Tensor | None:
    partial = own_part(hidden_states, weights_of(runner), PADDING_MASK(len(hidden_states)))
    if partial is None:
        return None
    note_launch(KERNEL, runner)
    return runner._maybe_reduce_final_output(partial, None, output_is_reduced=False)


def own_part(
    x: torch.Tensor, weights: MoeWeights, is_padding: torch.Tensor | None = None
) -> torch.Tensor | None:
    """This rank's part of the block's output, or None if the batch is stock's."""
    if not (is_token_rows(x, weights.up.depth) and takes(weights, len(x))):
        return None
    kernel = grouped_moe if is_grouped(weights, len(x)) else moe
    return kernel(x, weights, is_padding=is_padding)


def is_grouped(weights: MoeWeights, tokens: int) -> bool:
    return is_chosen(weights, tokens, default_settings(weights, tokens))
