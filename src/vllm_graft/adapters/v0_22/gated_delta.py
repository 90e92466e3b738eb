"""Our gated-delta kernels in the compiled graph: for prompts, mixed batches and large decodes.

They end with the gated norm, which stock leaves outside its operator, so they need their own.
"""

import logging
from types import MethodType
from typing import Any

import torch

from vllm_graft.adapters import gated_delta
from vllm_graft.adapters import gated_delta_prefill as prefill
from vllm_graft.adapters.graft import Symbol
from vllm_graft.kernels.gated_delta.layer import HEAD, Sequences

KERNEL, BATCHES = prefill.KERNEL, prefill.BATCHES
OPERATOR = "vllm::graft_gated_delta"
covers, is_meant_for = gated_delta.covers, gated_delta.is_meant_for

_OPERATORS = Symbol(
    "vllm.utils.torch_utils",
    uses="LayerNameType _encode_layer_name _resolve_layer_name direct_register_custom_op",
)
_READS = (
    Symbol(
        "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn:QwenGatedDeltaNetAttention",
        uses="_forward_method",
    ),
    Symbol(
        "vllm.v1.attention.backends.gdn_attn:GDNAttentionMetadata",
        uses="has_initial_state non_spec_query_start_loc non_spec_token_indx",
    ),
    Symbol("vllm.forward_context:ForwardContext", uses="no_compile_layers"),
    Symbol("vllm.config.compilation:CompilationConfig", uses="splitting_ops"),
)
_operators = _OPERATORS.value  # Looked up here, as torch.compile traces its use.
_logger = logging.getLogger("vllm.graft")


def is_wanted(backbone: Any, config: Any) -> bool:
    """One graph serves every length, so FlashInfer keeps all prefills where it would keep some."""
    if prefill.is_back_end_chosen(config):
        return False
    layers = (layer for layer in backbone.modules() if covers("", layer))
    if any(prefill.flashinfer_keeps_long_batches(layer, config) for layer in layers):
        _logger.info("graft: FlashInfer keeps gated-delta prefills: a rank has few heads")
        return False
    return True


def bind(layer: Any, config: Any) -> None:
    # Piecewise CUDA graphs end at these operators. The list is also part of the compile cache's
    # key, so a graph with our operator and one without it are never taken for each other.
    boundaries = config.compilation_config.splitting_ops
    if OPERATOR not in boundaries:
        boundaries.append(OPERATOR)
    layer._forward_method = MethodType(_forward, layer)


def _forward(layer: Any, hidden_states: torch.Tensor, output: torch.Tensor) -> None:
    qkvz, _ = layer.in_proj_qkvz(hidden_states)
    ba, _ = layer.in_proj_ba(hidden_states)
    tokens = hidden_states.size(0)
    normed = qkvz.new_empty((tokens, ba.size(1) // 2 * HEAD))
    torch.ops.vllm.graft_gated_delta(qkvz, ba, normed, _operators._encode_layer_name(layer.prefix))
    output[:tokens], _ = layer.out_proj(normed)


def _mix(qkvz: torch.Tensor, ba: torch.Tensor, out: torch.Tensor, layer_name: Any) -> None:
    name = _operators._resolve_layer_name(layer_name)
    layer = gated_delta.FORWARD_CONTEXT().no_compile_layers[name]
    prefill.mix_batch(layer, qkvz, ba, out, _sequences)


def _sequences(batch: Any) -> Sequences:
    """This release lists the requests that decode before the prompts. Layers share a batch."""
    if "graft_sequences" not in vars(batch):
        first = batch.num_decodes
        starts = batch.non_spec_query_start_loc
        batch.graft_sequences = Sequences(
            starts[first:] - batch.num_decode_tokens if first else starts,
            batch.non_spec_state_indices_tensor[first:],
            batch.has_initial_state[first:],
            rows=batch.non_spec_token_indx if batch.num_spec_decodes else None,
        )
    sequences: Sequences = batch.graft_sequences
    return sequences


_mix.__annotations__["layer_name"] = _operators.LayerNameType  # torch reads the schema from these.
_operators.direct_register_custom_op(
    OPERATOR.removeprefix("vllm::"), _mix, mutates_args=["out"], fake_impl=lambda *_, **__: None
)
