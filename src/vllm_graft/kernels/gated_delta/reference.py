"""What the gated-delta kernel computes, in FP64, one request and one token at a time."""

import torch
from torch.nn.functional import silu, softplus

from vllm_graft.kernels.gated_delta.layer import HEAD, TAPS, Cache, GatedDeltaWeights, Requests


def gated_delta_reference(
    qkvz: torch.Tensor,
    ba: torch.Tensor,
    weights: GatedDeltaWeights,
    cache: Cache,
    requests: Requests,
) -> torch.Tensor:
    """Updates the cache, whose state may be FP64, and returns [tokens, value heads * 128]."""
    inputs, gates = qkvz.double().tensor_split([weights.channels], -1)
    b, a = ba.double().chunk(2, -1)
    betas = b.sigmoid()
    decays = (-weights.a_log.double().exp() * softplus(a + weights.dt_bias.double())).exp()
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
        state = cache.state[slots[resume]].double()
        for step, token in enumerate(range(first, end)):
            mixed = silu((window[step : step + TAPS] * weights.conv.double().T).sum(0))
            query, key, value = _heads(mixed, weights)
            state = state * decays[token, :, None, None]
            delta = betas[token, :, None] * (value - torch.einsum("hvk,hk->hv", state, key))
            state = state + delta[:, :, None] * key[:, None, :]
            out[token] = torch.einsum("hvk,hk->hv", state, query)
            if slots[step] > 0:
                cache.state[slots[step]] = state

    normed = out * torch.rsqrt(out.square().mean(-1, keepdim=True) + weights.epsilon)
    gated = (normed * weights.norm.double()).flatten(1) * silu(gates)
    return gated.where(normed.flatten(1) != 0, 0)  # Padded rows give zero, whatever their gate.


def _heads(mixed: torch.Tensor, weights: GatedDeltaWeights) -> tuple[torch.Tensor, ...]:
    keys, values = weights.key_heads, weights.value_heads
    query, key, value = mixed.view(-1, HEAD).split([keys, keys, values])
    query, key = (
        (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)).repeat_interleave(
            values // keys, 0
        )
        for x in (query, key)
    )
    return query * HEAD**-0.5, key, value
