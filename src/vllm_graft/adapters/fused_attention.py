"""Our two launches in place of stock's five between an attention layer's projections.

They norm and rotate, write the cache, attend and gate, for a step whose requests bring few tokens.
"""

import functools
import logging
from typing import Any

import torch

from vllm_graft.adapters.dispatch import offer_calls
from vllm_graft.adapters.gated_delta import FORWARD_CONTEXT, GRAPH_MODE
from vllm_graft.adapters.graft import Symbol, note_launch
from vllm_graft.kernels.attention.launcher import (
    Batch,
    attend,
    check_cache,
    check_heads,
    most_new_tokens,
)
from vllm_graft.kernels.heads.launcher import Heads, check_positions
from vllm_graft.kernels.library import Unsupported, require

KERNEL = "the attention kernel"
MAX_TOKENS = 256
BATCHES = f"for decode steps of up to {MAX_TOKENS} tokens"

_LAYER = Symbol(
    "vllm.model_executor.models.qwen3_next:Qwen3NextAttention",
    wraps="forward",
    uses="__init__ attn k_norm num_heads num_kv_heads o_proj q_norm qkv_proj rotary_emb "
    "supports_fused_qk_norm_rope_gate",  # It scales scores by the root of the head's width.
    since="0.36.0",
)
_FLASH = Symbol(
    "vllm.v1.attention.backends.flash_attn:FlashAttentionImpl",
    uses="alibi_slopes do_kv_cache_update forward logits_soft_cap sinks sliding_window",
    since="0.36.0",
)
_READS = (
    Symbol(
        "vllm.model_executor.layers.attention.attention:Attention",
        uses="attn_type impl kv_cache kv_cache_torch_dtype kv_sharing_target_layer_name layer_name",
        since="0.36.0",
    ),
    Symbol(
        "vllm.v1.attention.backends.flash_attn:FlashAttentionMetadata",
        uses="block_table causal max_query_len mm_prefix_query_range_tensor query_start_loc "
        "rswa_prefix_lens seq_lens",
        since="0.36.0",
    ),
    Symbol(
        "vllm.model_executor.layers.rotary_embedding.mrope:MRotaryEmbedding",
        uses="cos_sin_cache mrope_section rotary_dim",
        since="0.36.0",
    ),
    Symbol("vllm.forward_context:ForwardContext", uses="slot_mapping", since="0.36.0"),
    Symbol(
        "vllm.config.parallel:ParallelConfig",
        uses="decode_context_parallel_size prefill_context_parallel_size",
        since="0.36.0",
    ),
    Symbol("vllm.config.vllm:VllmConfig", uses="kv_transfer_config"),
)


def is_meant_for(config: Any) -> bool:
    return False  # Nothing is lost where attention is of another kind.


def covers(name: str, layer: Any) -> bool:
    """Earlier releases have the layer too, but not the wait of `unwritten_keys`."""
    return _LAYER.is_required and _LAYER.is_type_of(layer)


def bind(layer: Any, config: Any) -> str:
    """Attention of another kind is the operator's choice, to which `require` does not object."""
    try:
        check(layer, config)
    except Unsupported as reason:
        return f"for no batch: {reason}"
    offer_calls(_LAYER, "forward")
    layer.graft_kernel = _forward
    return BATCHES


def check(layer: Any, config: Any) -> None:
    core, parallel = layer.attn, config.parallel_config
    require(_FLASH.is_type_of(core.impl), "attention is not FlashAttention")
    require(core.kv_cache_torch_dtype == torch.bfloat16, "the KV cache is not BF16")
    require(
        core.attn_type == "decoder"
        and core.kv_sharing_target_layer_name is None
        and core.impl.sliding_window == (-1, -1)
        and core.impl.alibi_slopes is None
        and core.impl.sinks is None
        and not core.impl.logits_soft_cap,
        "attention is not plain and causal over the whole context",
    )
    require(
        parallel.decode_context_parallel_size == parallel.prefill_context_parallel_size == 1,
        "context parallelism is on",
    )
    # It loads and saves each layer's cache from inside stock's call.
    require(config.kv_transfer_config is None, "a KV connector is configured")
    require(
        getattr(layer, "supports_fused_qk_norm_rope_gate", False),
        "the gate or the rotary embedding is not Qwen3.5's",
    )
    check_heads(heads_of(layer))


def heads_of(layer: Any) -> Heads:
    rotary = layer.rotary_emb
    time, height, width = getattr(rotary, "mrope_section", None) or (rotary.rotary_dim // 2, 0, 0)
    return Heads(
        queries=layer.num_heads,
        keys=layer.num_kv_heads,
        query_gain=layer.q_norm.weight,
        key_gain=layer.k_norm.weight,
        epsilon=layer.q_norm.variance_epsilon,
        angles=rotary.cos_sin_cache,
        sections=(time, height, width),
    )


def _forward(layer: Any, positions: torch.Tensor, hidden_states: Any) -> torch.Tensor | None:
    context, tokens = FORWARD_CONTEXT(), positions.shape[-1]
    mode, cache = context.cudagraph_runtime_mode, layer.attn.kv_cache
    # A piecewise graph is replayed for any mix of requests, whatever this batch holds.
    if not 0 < tokens <= MAX_TOKENS or mode == GRAPH_MODE.value.PIECEWISE:
        return None
    try:
        heads = heads_of(layer)
        batch = _batch_of(context, layer.attn.layer_name, tokens, most_new_tokens(heads))
        if batch is None:
            return None
        check_positions(positions, tokens)
        check_cache(cache, heads)  # It did not exist yet when the layer was bound.
    except Unsupported as reason:
        _say_stock_attends(str(reason))
        return None
    qkv, _ = layer.qkv_proj(hidden_states)
    # Tables are written before a graph, or before the embedding lookup of a draft, which waits.
    out = attend(qkv, positions, heads, cache, batch, read_early=mode == GRAPH_MODE.value.FULL)
    note_launch(KERNEL, layer)
    return layer.o_proj(out)[0]  # The layer keeps the tensor-parallel reduction.


@functools.cache
def _say_stock_attends(reason: str) -> None:
    logging.getLogger("vllm.graft").info("graft: %s is off: %s", KERNEL, reason)


def _batch_of(context: Any, name: str, tokens: int, new_tokens: int) -> Batch | None:
    """Under a full graph, `max_query_len` bounds every step that replays it."""
    if not isinstance(context.attn_metadata, dict) or not isinstance(context.slot_mapping, dict):
        return None  # A profiling run.
    step, slots = context.attn_metadata.get(name), context.slot_mapping.get(name)
    if (
        step is None
        or slots is None
        or not 0 < len(step.seq_lens) <= tokens <= len(slots)
        or not 0 < step.max_query_len <= new_tokens
        or step.causal is not True
        or step.mm_prefix_query_range_tensor is not None
        or step.rswa_prefix_lens is not None
        or getattr(step, "use_cascade", False)
    ):
        return None
    return Batch(
        step.query_start_loc, step.seq_lens, step.block_table, slots, int(step.max_query_len)
    )
