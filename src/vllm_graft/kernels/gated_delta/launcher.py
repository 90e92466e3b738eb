"""Launches decode.cu, or ring_decode.cu if the cache has a ring."""

import ctypes
from typing import NamedTuple

import torch

from vllm_graft.kernels.gated_delta.layer import (
    MAX_CLUSTER,
    Cache,
    GatedDeltaWeights,
    Requests,
    output_for,
)
from vllm_graft.kernels.gated_delta.ring import RingFields, ring_fields
from vllm_graft.kernels.library import address, fields, launch, require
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


class Schedule(NamedTuple):
    """How the ring's kernel goes about a step. Any values give the same bits."""

    strands: int  # The blocks among which a head's requests are dealt.
    early: bool = False  # A block asks for its next checkpoint before it replays this one's ring.


class _RingParams(ctypes.Structure):
    _fields_ = (
        ("step", _Params),
        ("ring", RingFields),
        ("schedule", ctypes.c_int * len(Schedule._fields)),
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
    out = output_for(qkvz, ba, weights, out)
    Decode(qkvz, ba, weights, cache, out).launch(requests, qkvz.shape[0], read_state_early)
    return out


class Decode:
    """A launch with all that does not depend on the batch checked and filled in."""

    def __init__(
        self,
        qkvz: torch.Tensor,
        ba: torch.Tensor,
        weights: GatedDeltaWeights,
        cache: Cache,
        out: torch.Tensor,
    ) -> None:
        output_for(qkvz, ba, weights, out)
        cache.check(weights, 1)
        self._device, self._cache = qkvz.device, cache
        self._params = _Params(
            *map(address, (qkvz, ba, weights.conv, weights.a_log, weights.dt_bias, weights.norm)),
            *map(address, (cache.conv, cache.state)),
            out=address(out),
            conv_slot_stride=cache.conv.stride(0),
            state_slot_stride=cache.state.stride(0),
            slot_count=min(len(cache.conv), len(cache.state)),
            qkvz_stride=qkvz.stride(0),
            key_heads=weights.key_heads,
            value_heads=weights.value_heads,
            epsilon=weights.epsilon,
        )
        self._ring = ring_fields(cache)
        self.schedule: Schedule | None = None  # In place of the default.

    def launch(self, requests: Requests, tokens: int, read_state_early: bool = False) -> None:
        """On the first `tokens` rows."""
        requests.check(tokens)
        p, slots = self._params, requests.slots
        p.requests, p.max_tokens = slots.shape
        if self._ring:
            p.max_tokens = 1 if requests.starts is None else self._cache.step_tokens
        self._cache.check_history(p.max_tokens)
        p.slots, p.starts, p.accepted = map(address, (slots, requests.starts, requests.accepted))
        p.slots_stride, p.tokens, p.read_state_early = slots.stride(0), tokens, read_state_early
        count = multiprocessors(self._device)
        if self._ring:
            require(self._ring.cursors or requests.starts is None, "drafts need the ring's cursors")
            schedule = self.schedule or default_schedule(p.value_heads, p.requests, count)
            launch("gated_delta_ring", _RingParams(p, self._ring, schedule), self._device)
            return
        p.shares, p.lookahead = _shares(p, count), _lookahead(p, count)
        launch("gated_delta", p, self._device)


def _shares(p: _Params, multiprocessors: int) -> int:
    """Blocks for each head. Past half of the SMs, they hold up the next projection's fetches."""
    fits = 2 * p.value_heads // p.key_heads <= MAX_CLUSTER
    blocks = 2 * p.value_heads * p.requests
    return 2 if fits and 2 * blocks <= multiprocessors else 1


def _lookahead(p: _Params, multiprocessors: int) -> int:
    """Two blocks fit on an SM. Where more follow, those two alone do not keep memory busy."""
    return multiprocessors if p.value_heads * p.requests > 2 * multiprocessors else 0


def default_schedule(value_heads: int, requests: int, multiprocessors: int) -> Schedule:
    """Two blocks fit on an SM. With a few turns for each, asking early was timed slower."""
    strands = max(1, 2 * multiprocessors // value_heads)
    return Schedule(strands, early=not strands < requests <= 8 * strands)
