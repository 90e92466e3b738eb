"""Our MoE kernels, in the compiled graph and outside it."""

from typing import Any

import torch
from vllm.forward_context import get_forward_context

from vllm_graft.adapters.dispatch import offer_calls
from vllm_graft.adapters.moe import block_weights, check_batches, check_runner, own_part
from vllm_graft.kernels.library import require
from vllm_graft.kernels.moe.weights import MoeWeights

KERNEL = "the MoE kernel"


def extend(stock: dict[str, Any]) -> None:
    offer_calls(stock["FusedMoE"], "forward")
    offer_calls(stock["MoERunner"], "_forward_impl")  # The body of vLLM's opaque operator.


def covers(name: str, layer: Any) -> bool:
    return type(layer).__name__ == "FusedMoE"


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
    partial = own_part(hidden_states, weights_of(layer))
    if partial is None:
        return None
    # With VLLM_USE_LAYERNAME=0, a block that is left to stock code finds itself by this count.
    get_forward_context().moe_layer_index += 1
    return layer.runner._maybe_reduce_final_output(partial, partial.shape[1])


def _forward_in_operator(
    runner: Any, layer: Any, hidden_states: torch.Tensor, *_: Any
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The graph adds the shared expert's output, which ours already holds."""
    partial = own_part(hidden_states, weights_of(layer))
    return None if partial is None else (torch.zeros_like(partial), partial)
