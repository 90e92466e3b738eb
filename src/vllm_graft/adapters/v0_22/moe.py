"""Our MoE kernels, in the compiled graph and outside it."""

from typing import Any

import torch

from vllm_graft.adapters import moe
from vllm_graft.adapters.dispatch import offer_calls
from vllm_graft.adapters.graft import Symbol, note_launch
from vllm_graft.adapters.moe import block_weights, check_batches, check_runner, own_part
from vllm_graft.kernels.library import require
from vllm_graft.kernels.moe.weights import MoeWeights

KERNEL, BATCHES = moe.KERNEL, moe.BATCHES
is_meant_for = moe.is_meant_for

_LAYER = Symbol(
    "vllm.model_executor.layers.fused_moe.layer:FusedMoE",
    wraps="forward",
    uses="expert_map quant_method runner",
)
# That method is the body of vLLM's opaque operator.
_RUNNER = Symbol(
    "vllm.model_executor.layers.fused_moe.runner.moe_runner:MoERunner", wraps="_forward_impl"
)
_FORWARD_CONTEXT = Symbol("vllm.forward_context:get_forward_context")
_READS = (
    Symbol("vllm.forward_context:ForwardContext", uses="moe_layer_index"),
    Symbol("vllm.config.model:ModelConfig", uses="enable_return_routed_experts"),
)


def extend(stock: dict[str, Any]) -> None:
    offer_calls(_LAYER, "forward")
    offer_calls(_RUNNER, "_forward_impl")


def covers(name: str, layer: Any) -> bool:
    return _LAYER.is_type_of(layer)


def bind(layer: Any, config: Any) -> str:
    check_runner(layer.runner, config)
    require(not config.model_config.enable_return_routed_experts, "routed experts are returned")
    batches = check_batches(weights_of(layer))
    layer.graft_kernel = _forward
    layer.runner.graft_kernel = _forward_in_operator
    return batches


def weights_of(layer: Any) -> MoeWeights:
    return block_weights(layer.runner, layer)


def _forward(
    layer: Any, hidden_states: torch.Tensor, router_logits: torch.Tensor, input_ids: Any = None
) -> torch.Tensor | None:
    partial = _own_part(layer, hidden_states)
    if partial is None:
        return None
    # With VLLM_USE_LAYERNAME=0, a block that is left to stock code finds itself by this count.
    _FORWARD_CONTEXT().moe_layer_index += 1
    return layer.runner._maybe_reduce_final_output(partial, partial.shape[1])


def _forward_in_operator(
    runner: Any, layer: Any, hidden_states: torch.Tensor, *_: Any
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The graph adds the shared expert's output, which ours already holds."""
    partial = _own_part(layer, hidden_states)
    return None if partial is None else (torch.zeros_like(partial), partial)


def _own_part(layer: Any, hidden_states: torch.Tensor) -> torch.Tensor | None:
    partial = own_part(hidden_states, weights_of(layer))
    if partial is not None:
        note_launch(KERNEL, layer)
    return partial
