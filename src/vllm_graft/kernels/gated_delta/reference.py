"""What the gated-delta kernels compute, in FP64, one request and one token at a time."""

import itertools
from collections.abc import Iterator

import torch
from torch.nn.functional import silu, softplus

from vllm_graft.kernels.gated_delta.layer import (
    HEAD,
    TAPS,
    Cache,
    GatedDeltaWeights,
    Requests,
    Sequences,
)


def gated_delta_reference(
    qkvz: torch.Tensor,
    ba: torch.Tensor,
    weights: GatedDeltaWeights,
    cache: Cache,
    requests: Requests,
) -> torch.Tensor:
    """Updates the cache, whose state may be FP64, and returns [tokens, value heads * 128]."""
    inputs, gates = qkvz.double().tensor_split([weights.channels], -1)
    out = torch.zeros_like(gates).unflatten(-1, (-1, HEAD))

    count = len(requests.slots)
    starts = range(count + 1) if requests.starts is None else requests.starts.tolist()
    accepted = [1] * count if requests.accepted is None else requests.accepted.tolist()
    for request, slots in enumerate(requests.slots.tolist()):
        first, end = starts[request], starts[request + 1]
        resume = min(max(accepted[request], 1), len(slots)) - 1
        if slots[0] <= 0 or slots[resume] <= 0 or first == end:
            continue
        history = cache.conv[slots[0], resume : resume + TAPS - 1]
        window = torch.cat([history.double(), inputs[first:end]])
        cache.conv[slots[0], : len(window) - 1] = window[1:]
        states = _recur(window, ba[first:end], weights, cache.state[slots[resume]], out[first:end])
        for slot, state in zip(slots, states, strict=False):
            if slot > 0:
                cache.state[slot] = state
    return _gated_norm(out, gates, weights)


def current_state(cache: Cache, slot: int) -> torch.Tensor:
    """What a slot's checkpoint and the live rows of its ring stand for, as [value heads, V, K].

    A step over a ring computes what `gated_delta_reference` does from this state.
    """
    state, ring = cache.state[slot].double(), cache.ring
    if ring is None:
        return state
    if ring.cursors is None:
        start, count = 0, int(ring.logs[slot, 0, -1])
    else:
        start, count = ring.cursors[slot].tolist()
    keys = ring.keys[slot].repeat_interleave(len(state) // ring.keys.shape[1], 0)
    before = torch.zeros_like(state[:, 0, 0])
    for row in ((start + index) % ring.logs.shape[-1] for index in range(count)):
        log, update, key = (
            part[:, row].double() for part in (ring.logs[slot], ring.updates[slot], keys)
        )
        state = state * (log - before).exp()[:, None, None] + update[..., None] * key[:, None]
        before = log
    return state


def gated_delta_prefill_reference(
    qkvz: torch.Tensor,
    ba: torch.Tensor,
    weights: GatedDeltaWeights,
    cache: Cache,
    sequences: Sequences,
) -> torch.Tensor:
    """The same for a prefill. Rows that no sequence has give zero."""
    inputs, gates = qkvz.double().tensor_split([weights.channels], -1)
    out = torch.zeros_like(gates).unflatten(-1, (-1, HEAD))

    for index, (start, end) in enumerate(itertools.pairwise(sequences.starts.tolist())):
        if start == end:
            continue
        first = start if sequences.rows is None else int(sequences.rows[start])
        rows, slot = slice(first, first + end - start), int(sequences.slots[index])
        history, initial = cache.conv[slot, : TAPS - 1], cache.state[slot]
        if slot <= 0 or not sequences.resumes[index]:
            history, initial = torch.zeros_like(history), torch.zeros_like(initial)
        stores = [(end - start, slot)]
        for checkpoints in filter(None, (sequences.checkpoints, sequences.earlier)):
            stores.append((int(checkpoints.offsets[index]), int(checkpoints.slots[index])))
        window = torch.cat([history.double(), inputs[rows]])
        for done, state in enumerate(_recur(window, ba[rows], weights, initial, out[rows]), 1):
            for target in (target for offset, target in stores if offset == done and target > 0):
                cache.conv[target, : TAPS - 1] = window[done : done + TAPS - 1]
                cache.state[target] = state
    return _gated_norm(out, gates, weights)


def _recur(
    window: torch.Tensor,
    ba: torch.Tensor,
    weights: GatedDeltaWeights,
    state: torch.Tensor,
    out: torch.Tensor,
) -> Iterator[torch.Tensor]:
    """Fills each token's row of `out`, and yields the state after that token."""
    b, a = ba.double()[..., None, None].chunk(2, 1)
    rates = -weights.a_log.double().exp()[:, None, None]
    decays = (rates * softplus(a + weights.dt_bias.double()[:, None, None])).exp()
    mixed = silu(sum(window[tap : tap + len(ba)] * weights.conv[:, tap] for tap in range(TAPS)))
    steps = zip(*_heads(mixed, weights), b.sigmoid(), decays, strict=True)
    for token, (query, key, value, beta, decay) in enumerate(steps):
        state = state * decay
        state = state + beta * (value - state @ key) * key.mT
        out[token] = (state @ query)[..., 0]
        yield state


def _gated_norm(out: torch.Tensor, gates: torch.Tensor, weights: GatedDeltaWeights) -> torch.Tensor:
    normed = out * torch.rsqrt(out.square().mean(-1, keepdim=True) + weights.epsilon)
    gated = (normed * weights.norm.double()).flatten(1) * silu(gates)
    return gated.where(normed.flatten(1) != 0, 0)  # Padded rows give zero, whatever their gate.


def _heads(mixed: torch.Tensor, weights: GatedDeltaWeights) -> tuple[torch.Tensor, ...]:
    """The queries, keys and values, as [tokens, value heads, 128, 1]."""
    keys, values = weights.key_heads, weights.value_heads
    query, key, value = mixed.view(len(mixed), -1, HEAD, 1).split([keys, keys, values], 1)
    query, key = (
        (x * torch.rsqrt(x.square().sum(2, keepdim=True) + 1e-6)).repeat_interleave(
            values // keys, 1
        )
        for x in (query, key)
    )
    return query * HEAD**-0.5, key, value
