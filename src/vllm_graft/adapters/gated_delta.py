"""Our gated-delta kernel for batches that only decode, with drafts or without."""

import os
from collections.abc import Sequence
from typing import Any

import torch

from vllm_graft.adapters import linear as linear_adapter
from vllm_graft.adapters.dispatch import offer_calls
from vllm_graft.adapters.graft import Symbol, note_launch
from vllm_graft.kernels.gated_delta.launcher import gated_delta_decode
from vllm_graft.kernels.gated_delta.layer import (
    HEAD,
    MAX_TOKENS_PER_REQUEST,
    Cache,
    GatedDeltaWeights,
    Requests,
    Ring,
)
from vllm_graft.kernels.library import require
from vllm_graft.kernels.linear.launcher import linear

KERNEL = "the gated-delta kernel"
BATCHES = "for batches that only decode"
RING = "the state ring"

GRAPH_MODE = Symbol("vllm.config.compilation:CUDAGraphMode", uses="FULL PIECEWISE")
FORWARD_CONTEXT = Symbol("vllm.forward_context:get_forward_context")
_LAYER = Symbol(
    "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn:QwenGatedDeltaNetAttention",
    wraps="forward_cuda",
    uses="A_log activation conv1d disable_tp_for_ba_proj dt_bias get_state_dtype "
    "gqa_interleaved_layout head_k_dim head_v_dim in_proj_ba in_proj_qkvz kv_cache norm num_spec "
    "out_proj prefix",
)
_IS_CONV_BY_CHANNEL = Symbol("vllm.model_executor.layers.mamba.mamba_utils:is_conv_state_dim_first")
_READS = (
    Symbol(
        "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn:QwenGatedDeltaNetAttention",
        uses="use_replayssm",
        since="0.23",
    ),
    Symbol(
        "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn:QwenGatedDeltaNetAttention",
        uses="beta_scale split_ba tp_size",
        since="0.35.0",
    ),
    Symbol("vllm.model_executor.layers.layernorm:RMSNormGated", uses="activation eps weight"),
    Symbol(
        "vllm.v1.attention.backends.gdn_attn:GDNAttentionMetadata",
        uses="non_spec_state_indices_tensor num_accepted_tokens num_actual_tokens num_decodes "
        "num_prefills num_spec_decodes spec_query_start_loc spec_sequence_masks "
        "spec_state_indices_tensor",
    ),
    Symbol("vllm.forward_context:ForwardContext", uses="attn_metadata cudagraph_runtime_mode"),
    Symbol("vllm.config.compilation:CompilationConfig", uses="cudagraph_mode"),
    Symbol("vllm.config.model:ModelConfig", uses="get_layers_start_end_indices"),
)


def extend(stock: dict[str, Any]) -> None:
    # The decoder layer calls forward_cuda directly, not forward.
    offer_calls(_LAYER, "forward_cuda")


def is_meant_for(config: Any) -> bool:
    first, end = config.model_config.get_layers_start_end_indices(config.parallel_config)
    return "linear_attention" in config.model_config.hf_text_config.layer_types[first:end]


def covers(name: str, layer: Any) -> bool:
    return _LAYER.is_type_of(layer)


def bind(layer: Any, config: Any) -> None:
    require(not layer.use_replayssm or has_ring(layer), "ReplaySSM is on")
    check(layer, config)
    offer_calls(_LAYER, "forward_cuda")
    layer.graft_kernel = decode


def check(layer: Any, config: Any) -> None:
    require("VLLM_GDN_DECODE_KERNEL" not in os.environ, "VLLM_GDN_DECODE_KERNEL is set")
    require(getattr(layer, "beta_scale", 1) == 1, "the gating is not Qwen3.5's")
    check_layer(layer, config, any_ba=True)


def check_layer(layer: Any, config: Any, any_ba: bool = False) -> None:
    """What holds on every release. With `any_ba`, stock code may project b and a."""
    require(
        config.compilation_config.cudagraph_mode != GRAPH_MODE.value.PIECEWISE,
        "decode runs in piecewise CUDA graphs",
    )
    require(layer.head_k_dim == layer.head_v_dim == HEAD, f"the heads are not {HEAD} wide")
    require(
        not layer.gqa_interleaved_layout and (any_ba or not layer.disable_tp_for_ba_proj),
        "the projections are interleaved or replicated",
    )
    require(layer.activation == layer.norm.activation == "silu", "the gating is not Qwen3.5's")
    require(
        layer.num_spec < MAX_TOKENS_PER_REQUEST,
        f"there are over {MAX_TOKENS_PER_REQUEST - 1} draft tokens",
    )
    require(
        layer.get_state_dtype()[:2] == (torch.bfloat16, torch.float32),
        "the cache is not BF16 conv state and FP32 recurrent state",
    )
    require(not _IS_CONV_BY_CHANNEL(), "the conv state is stored by channel")
    if not any_ba or _reads_ba(layer):
        require(not linear_adapter.matrix_of(layer.in_proj_ba).is_fp8, "b and a are quantised")
    weights_of(layer)


def weights_of(layer: Any) -> GatedDeltaWeights:
    return GatedDeltaWeights(
        conv=layer.conv1d.weight.squeeze(1),
        a_log=layer.A_log,
        dt_bias=layer.dt_bias,
        norm=layer.norm.weight,
        epsilon=layer.norm.eps,
    )


def has_ring(layer: Any) -> bool:
    """Whether `state_ring` has taken the layer's ring for our kernels."""
    return bool(getattr(layer, "graft_ring", False))


def cache_of(layer: Any) -> Cache:
    conv, state, *ring = layer.kv_cache
    if not ring:
        return Cache(conv, state)
    return Cache(conv, state, Ring(*ring[: 4 if layer.use_replayssm_trackers else 3]))


def note_decode(layer: Any) -> None:
    note_launch(KERNEL, layer)
    if has_ring(layer):
        note_launch(RING, layer)


def decode(layer: Any, hidden_states: torch.Tensor, qkvz_input: Any = None) -> torch.Tensor | None:
    """The whole layer on every release, or None unless the batch only decodes."""
    context = FORWARD_CONTEXT()
    # A piecewise graph is replayed for any mix of requests, whatever this batch holds.
    if context.cudagraph_runtime_mode == GRAPH_MODE.value.PIECEWISE:
        return None
    batch = batch_of(layer)
    requests = None if batch is None or batch.num_prefills else decoding_requests(batch)
    if requests is None:
        return None
    qkvz, ba = project(layer, hidden_states, qkvz_input)
    normed = gated_delta_decode(
        qkvz,
        ba,
        weights_of(layer),
        cache_of(layer),
        requests,
        read_state_early=context.cudagraph_runtime_mode == GRAPH_MODE.value.FULL,
    )
    note_decode(layer)
    return layer.out_proj(normed)[0]


def project(layer: Any, hidden_states: torch.Tensor, qkvz_input: Any) -> Sequence[torch.Tensor]:
    """qkvz and ba, for a small batch."""
    if not _reads_ba(layer):
        return project_by_stock(layer, hidden_states, qkvz_input)
    ba_weights = linear_adapter.matrix_of(layer.in_proj_ba)
    if linear_adapter.takes(layer.in_proj_qkvz, hidden_states):
        return linear_adapter.multiply(layer.in_proj_qkvz, hidden_states, ba_weights)
    qkvz, _ = layer.in_proj_qkvz(hidden_states if qkvz_input is None else qkvz_input)
    (ba,) = linear(hidden_states, ba_weights)  # Last, so that the states load meanwhile.
    return qkvz, ba


def project_by_stock(
    layer: Any, hidden_states: torch.Tensor, qkvz_input: Any
) -> Sequence[torch.Tensor]:
    """qkvz and this rank's ba, from weights of any format."""
    qkvz, _ = layer.in_proj_qkvz(hidden_states if qkvz_input is None else qkvz_input)
    ba, _ = layer.in_proj_ba(hidden_states)
    return qkvz, torch.cat(layer.split_ba(ba), -1) if _has_all_heads(layer) else ba.contiguous()


def _reads_ba(layer: Any) -> bool:
    return linear_adapter.is_unquantized(layer.in_proj_ba) and not _has_all_heads(layer)


def _has_all_heads(layer: Any) -> bool:
    """Under GPTQ and AWQ, each rank projects b and a for the other ranks' heads too."""
    return bool(layer.disable_tp_for_ba_proj and layer.tp_size > 1)


def batch_of(layer: Any) -> Any:
    """vLLM's description of this step for this layer. A profiling run has none."""
    by_layer = FORWARD_CONTEXT().attn_metadata
    return by_layer.get(layer.prefix) if isinstance(by_layer, dict) else None


def decoding_requests(batch: Any) -> Requests | None:
    """Without drafts they have the batch's first rows. With them, rows are counted among theirs."""
    if batch.spec_sequence_masks is None:
        rows = batch.num_decodes if batch.num_prefills else batch.num_actual_tokens
        slots = batch.non_spec_state_indices_tensor
        return Requests(slots[:rows, None]) if batch.num_decodes else None
    if batch.num_decodes:
        return None
    count = batch.num_spec_decodes
    return Requests(
        batch.spec_state_indices_tensor[:count],
        batch.spec_query_start_loc[: count + 1],
        batch.num_accepted_tokens[:count],
    )
