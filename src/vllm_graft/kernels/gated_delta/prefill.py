"""Launches prepare.cu and scan.cu."""

import ctypes

import torch

from vllm_graft.kernels.gated_delta.layer import (
    HEAD,
    Cache,
    GatedDeltaWeights,
    Sequences,
    output_for,
)
from vllm_graft.kernels.library import address, fields, launch
from vllm_graft.kernels.settings import multiprocessors

CHUNK = 64
_LEAD = 12  # Chunks by which the preparation may be ahead of the scan.
# For one chunk of one head: the queries, the keys and a flag; two triangles and two rows of decays.
_KEY_BYTES = 2 * CHUNK * HEAD * 2 + 4
_VALUE_BYTES = 2 * CHUNK * CHUNK * 2 + 2 * CHUNK * 4


class _Params(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "qkvz ba conv_weight a_log dt_bias norm_weight conv_state state"),
        *fields(ctypes.c_void_p, "starts slots resumes rows checkpoint_offsets checkpoint_slots"),
        *fields(ctypes.c_void_p, "workspace out"),
        *fields(ctypes.c_int64, "workspace_bytes conv_slot_stride state_slot_stride"),
        *fields(ctypes.c_int, "slot_count slots_stride qkvz_stride sequences chunks"),
        *fields(ctypes.c_int, "key_heads value_heads prepare_blocks lead"),
        *fields(ctypes.c_float, "epsilon"),
    )


def gated_delta_prefill(
    qkvz: torch.Tensor,
    ba: torch.Tensor,
    weights: GatedDeltaWeights,
    cache: Cache,
    sequences: Sequences,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Updates the cache and returns [tokens, value heads * 128]. It writes only sequences' rows."""
    out = output_for(qkvz, ba, weights, out)
    sequences.check()
    cache.check(weights, 1)
    key_heads, value_heads, count = weights.key_heads, weights.value_heads, sequences.slots.numel()
    chunks = qkvz.shape[0] // CHUNK + count
    workspace_bytes = chunks * (key_heads * _KEY_BYTES + value_heads * _VALUE_BYTES)
    workspace = qkvz.new_empty(workspace_bytes // qkvz.element_size())
    checkpoints = sequences.checkpoints
    params = _Params(
        *map(address, (qkvz, ba, weights.conv, weights.a_log, weights.dt_bias, weights.norm)),
        *map(address, (cache.conv, cache.state)),
        *map(address, (sequences.starts, sequences.slots, sequences.resumes, sequences.rows)),
        checkpoint_offsets=checkpoints and address(checkpoints.offsets),
        checkpoint_slots=checkpoints and address(checkpoints.slots),
        workspace=address(workspace),
        out=address(out),
        workspace_bytes=workspace_bytes,
        conv_slot_stride=cache.conv.stride(0),
        state_slot_stride=cache.state.stride(0),
        slot_count=min(cache.conv.shape[0], cache.state.shape[0]),
        slots_stride=sequences.slots.stride(0),
        qkvz_stride=qkvz.stride(0),
        sequences=count,
        chunks=chunks,
        key_heads=key_heads,
        value_heads=value_heads,
        prepare_blocks=_prepare_blocks(qkvz.device, value_heads),
        lead=_LEAD,
        epsilon=weights.epsilon,
    )
    launch("gated_delta_prefill", params, qkvz.device)
    return out


def _prepare_blocks(device: torch.device, value_heads: int) -> int:
    """Leaves the scan a pair of multiprocessors for each head, if that is at most half of them."""
    pairs = multiprocessors(device) // 2
    return 2 * (pairs - value_heads if 2 * value_heads <= pairs else pairs)
