"""Launches the MoE block's kernels without their router and shared expert."""

import ctypes

import torch

from vllm_graft.kernels import shapes
from vllm_graft.kernels.grouped_moe import launcher as grouped
from vllm_graft.kernels.library import address, fields, is_aligned, is_dense, launch, require
from vllm_graft.kernels.moe import launcher as streamed
from vllm_graft.kernels.routed.weights import RoutedTokens, RoutedWeights
from vllm_graft.kernels.settings import Settings, tuned


class _Routed(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "experts weights values scales"),
        *fields(ctypes.c_int, "index_words"),
    )


class _StreamedParams(ctypes.Structure):
    _fields_ = (("block", streamed.Params), ("routed", _Routed))


class _GroupedParams(ctypes.Structure):
    _fields_ = (("block", grouped.Params), ("routed", _Routed))


def most_tokens(weights: RoutedWeights) -> int | None:
    return None if grouped.supports(weights) else streamed.MAX_TOKENS


def shape_name(weights: RoutedWeights, gets_all_tokens: bool, rival: str) -> str:
    """A rank gets every rank's tokens, or only those that chose one of its experts.

    Stock has several expert kernels, and a timing against one says nothing of another.
    """
    held = f"{weights.local_experts} here, {'all' if gets_all_tokens else 'own'} tokens"
    kind = f"{weights.top_k} of {weights.experts} experts, {held}, against {rival}"
    return shapes.name_of(kind, weights.up.is_fp8, weights.up.depth, weights.down.depth)


def default_settings(weights: RoutedWeights, tokens: int) -> Settings:
    """Those of the whole block at the batch that reads as many experts."""
    share = -(-tokens * weights.local_experts // weights.experts)
    return tuned(weights.up.values.device, weights.up.is_fp8, share)


def routed_experts(
    tokens: RoutedTokens,
    weights: RoutedWeights,
    out: torch.Tensor | None = None,
    settings: Settings | None = None,
) -> torch.Tensor:
    """Each token's weighted sum over its experts on this rank: zeros if it has none here."""
    count, hidden = len(tokens.values), weights.up.depth
    if out is None:
        out = tokens.values.new_empty((count, hidden), dtype=torch.bfloat16)
    if count == 0:
        return out
    tokens.check(weights)
    require(
        is_dense(out, torch.bfloat16, count, hidden) and is_aligned(out),
        "the output is not a BF16 row for each token",
    )
    settings = settings or default_settings(weights, count)
    is_fp8 = tokens.scales is not None
    routed = _Routed(
        *map(address, (tokens.experts, tokens.shares, tokens.values if is_fp8 else None)),
        address(tokens.scales),
        tokens.experts.element_size() // 4,
    )
    # Each workspace is kept until its launch is queued.
    if grouped.is_chosen(weights, count, settings):
        block, _workspace = grouped.routed_params(tokens.values, weights, weights.experts, out)
        launch("grouped_routed", _GroupedParams(block, routed), out.device)
    else:
        x = torch.empty_like(out) if is_fp8 else tokens.values
        part, _buffers = streamed.routed_params(x, weights, weights.experts, out, settings)
        launch("moe_routed", _StreamedParams(part, routed), out.device)
    return out
