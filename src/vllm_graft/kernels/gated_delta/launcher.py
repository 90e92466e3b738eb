"""Launches decode.cu."""

import ctypes

import torch

from vllm_graft.kernels.gated_delta.layer import (
    MAX_CLUSTER,
    Cache,
    GatedDeltaWeights,
    Requests,
    output_for,
)
from vllm_graft.kernels.library import address, fields, launch
from vllm_graft.kernels.settings import multiprocessors


class _Params(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "qkvz ba conv_weight a_log dt_bias norm_weight conv_state state"),
        *fields(ctypes.c_void_p, "slots starts accepted out"),
        *fields(ctypes.c_int64, "conv_slot_stride state_slot_stride"),
        *fields(ctypes.c_int, "slot_count slots_stride qkvz_stride tokens requests"),
        *fields(ctypes.c_int, "max_tokens key_heads value_heads shares lookahead read_state_early"),
        *fields(ctypes.c_float, "epsilon"),
    )


def gated_delta_decode(
    qkvz: torch.Tensor,
    ba: torch.Tensor,
    weights: GatedDeltaWeights,
    cache: Cache,
    requests: Requests,
    *,
    read_state_early: bool = False,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Updates the cache and returns [tokens, value heads * 128], with zeros in padded rows.

    With `read_state_early`, the cache and `requests` are read while earlier kernels still run.
    That is safe in a CUDA graph in which nothing before this step writes them.
    """
    tokens = qkvz.shape[0]
    requests.check(tokens)
    cache.check(weights, requests.slots.shape[1])
    out = output_for(qkvz, ba, weights, out)
    params = _Params(
        *map(address, (qkvz, ba, weights.conv, weights.a_log, weights.dt_bias, weights.norm)),
        *map(address, (cache.conv, cache.state)),
        *map(address, (requests.slots, requests.starts, requests.accepted, out)),
        conv_slot_stride=cache.conv.stride(0),
        state_slot_stride=cache.state.stride(0),
        slot_count=min(len(cache.conv), len(cache.state)),
        slots_stride=requests.slots.stride(0),
        qkvz_stride=qkvz.stride(0),
        tokens=tokens,
        requests=requests.slots.shape[0],
        max_tokens=requests.slots.shape[1],
        key_heads=weights.key_heads,
        value_heads=weights.value_heads,
        shares=_shares(weights, requests),
        lookahead=_lookahead(weights, requests),
        read_state_early=read_state_early,
        epsilon=weights.epsilon,
    )
    launch("gated_delta", params, qkvz.device)
    return out


def _shares(weights: GatedDeltaWeights, requests: Requests) -> int:
    """Blocks for each head. Past half of the SMs, they hold up the next projection's fetches."""
    fits = 2 * weights.value_heads // weights.key_heads <= MAX_CLUSTER
    blocks = 2 * weights.value_heads * len(requests.slots)
    return 2 if fits and 2 * blocks <= multiprocessors(requests.slots.device) else 1


def _lookahead(weights: GatedDeltaWeights, requests: Requests) -> int:
    """Two blocks fit on an SM. Where more follow, those two alone do not keep memory busy."""
    count = multiprocessors(requests.slots.device)
    return count if weights.value_heads * len(requests.slots) > 2 * count else 0
