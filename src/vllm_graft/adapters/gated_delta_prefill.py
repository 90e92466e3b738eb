"""Our gated-delta kernels for batches that hold prompts, and for piecewise CUDA graphs."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.logger import init_logger
from vllm.utils.flashinfer import has_flashinfer

from vllm_graft.adapters import gated_delta
from vllm_graft.kernels.gated_delta.launcher import gated_delta_decode
from vllm_graft.kernels.gated_delta.layer import HEAD, Cache, Checkpoints, Sequences
from vllm_graft.kernels.gated_delta.prefill import gated_delta_prefill

KERNEL = "the gated-delta prefill"
BATCHES = "for batches that hold prompts"

_SMALL_BATCH = 256  # Up to here, b and a are projected as in decode.
# FlashInfer splits a long sequence over idle multiprocessors, which wins where heads are few.
_ENOUGH_HEADS = 32
_MAX_TOKENS_WITH_FEW_HEADS = 2048

_logger = init_logger("vllm.graft")


def covers(name: str, layer: Any) -> bool:
    if not gated_delta.covers(name, layer) or layer.graft_kernel is None:
        return False
    return not is_back_end_chosen(layer.vllm_config)


def is_back_end_chosen(config: Any) -> bool:
    """A prefill back end that the operator chose keeps its work, and vLLM's log names it."""
    options = config.additional_config
    chosen = options.get("gdn_prefill_backend", "auto") if isinstance(options, dict) else "auto"
    return str(chosen).strip().lower() != "auto"


def flashinfer_keeps_long_batches(layer: Any, config: Any) -> bool:
    return bool(
        layer.gdn_prefill_backend == "flashinfer"
        and gated_delta.weights_of(layer).value_heads < _ENOUGH_HEADS
        and config.scheduler_config.max_num_batched_tokens > _MAX_TOKENS_WITH_FEW_HEADS
        and has_flashinfer()
    )


def bind(layer: Any, config: Any) -> None:
    layer.graft_prefill_limit = None
    if flashinfer_keeps_long_batches(layer, config):
        layer.graft_prefill_limit = _MAX_TOKENS_WITH_FEW_HEADS
        _logger.info_once(
            "graft: FlashInfer keeps gated-delta prefills of over %d tokens: a rank has few heads",
            _MAX_TOKENS_WITH_FEW_HEADS,
        )
    layer.graft_kernel = _forward
    _skip_stock_warm_up()


def takes_every_batch(layer: Any) -> bool:
    return getattr(layer, "graft_kernel", None) is _forward and layer.graft_prefill_limit is None


@functools.cache
def _skip_stock_warm_up() -> None:
    """vLLM would compile Triton kernels for layers that never launch them."""
    from vllm.model_executor.warmup import qwen_triton_warmup as warm_up

    wants_warming = warm_up._is_qwen_gdn_layer
    warm_up._is_qwen_gdn_layer = lambda layer: wants_warming(layer) and not takes_every_batch(layer)


def _forward(
    layer: Any, hidden_states: torch.Tensor, qkvz_input: Any = None
) -> torch.Tensor | None:
    decoded = gated_delta.decode(layer, hidden_states, qkvz_input)
    tokens = hidden_states.shape[0]
    if decoded is not None or tokens > (layer.graft_prefill_limit or tokens):
        return decoded
    if tokens <= _SMALL_BATCH:
        qkvz, ba = gated_delta.project(layer, hidden_states, qkvz_input)
    else:
        qkvz, _ = layer.in_proj_qkvz(hidden_states if qkvz_input is None else qkvz_input)
        ba, _ = layer.in_proj_ba(hidden_states)
    normed = qkvz.new_empty((tokens, ba.shape[1] // 2 * HEAD))
    mix(layer, qkvz, ba, normed)
    return layer.out_proj(normed)[0]


@eager_break_during_capture
def mix(layer: Any, qkvz: torch.Tensor, ba: torch.Tensor, out: torch.Tensor) -> None:
    """From the projections to the normed output, for any batch. A piecewise graph calls it anew."""
    mix_batch(layer, qkvz, ba, out, _sequences)


def mix_batch(
    layer: Any,
    qkvz: torch.Tensor,
    ba: torch.Tensor,
    out: torch.Tensor,
    sequences_of: Callable[[Any], Sequences],
) -> None:
    """The same on every release. Each has its own way to describe a batch's prompts."""
    batch = gated_delta.batch_of(layer)
    if batch is None:
        out.zero_()
        return
    layer_data = gated_delta.weights_of(layer), Cache(*layer.kv_cache)
    requests = gated_delta.decoding_requests(batch)
    if not batch.num_prefills:
        if requests is None:
            out.zero_()
        else:
            gated_delta_decode(qkvz, ba, *layer_data, requests, out=out)
        return

    first = batch.num_decode_tokens
    end = first + batch.num_prefill_tokens + batch.num_spec_decode_tokens
    if end < out.shape[0]:
        out[end:].zero_()
    if requests and batch.num_spec_decodes:
        rows = batch.spec_token_indx  # A short prompt may lie between two requests with drafts.
        out[rows] = gated_delta_decode(qkvz[rows], ba[rows], *layer_data, requests)
    elif requests:
        gated_delta_decode(qkvz[:first], ba[:first], *layer_data, requests, out=out[:first])
        qkvz, ba, out = qkvz[first:], ba[first:], out[first:]
    gated_delta_prefill(qkvz, ba, *layer_data, sequences_of(batch), out=out)


def _sequences(batch: Any) -> Sequences:
    checkpoints = None
    if planned := batch.checkpoint:  # It also has a row for each request that decodes.
        first = batch.num_decodes
        checkpoints = Checkpoints(planned.checkpoint_offsets[first:], planned.state_indices[first:])
    return Sequences(
        batch.prefill_query_start_loc,
        batch.prefill_state_indices,
        batch.prefill_has_initial_state,
        checkpoints,
        batch.non_spec_token_indx if batch.num_spec_decodes else None,
    )
