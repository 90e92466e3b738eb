"""Launches the MoE block: the router's projection, then route.cu, up.cu and down.cu."""

import ctypes
import math

import torch

from vllm_graft.kernels.library import address, fields, is_dense, launch, require
from vllm_graft.kernels.linear.launcher import linear
from vllm_graft.kernels.matrix import BLOCK, MatrixParams
from vllm_graft.kernels.moe.weights import MoeWeights
from vllm_graft.kernels.settings import Settings, tuned, warps_for

MAX_TOKENS = 128

_ITEM_PAIRS = 8
_ITEM_WORDS = 2 + _ITEM_PAIRS
_MAX_DOWN_WARPS = 24
_MAX_DOWN_RESULTS = 3072  # Pairs times splits: what fits in shared memory.
_ROUTER_SETTINGS = Settings(short_chunks=1, short_groups=1)


class _Upcoming(ctypes.Structure):
    _fields_ = (("address", ctypes.c_void_p), ("bytes", ctypes.c_int))


class _Params(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "x logits shared_logits expert_map is_padding"),
        *fields(MatrixParams, "up shared_up down shared_down"),
        *fields(ctypes.c_void_p, "items pair_weights activations out"),
        *fields(_Upcoming, "while_routing while_summing"),
        *fields(ctypes.c_int, "x_stride tokens hidden width shared_width up_before_gate"),
        *fields(ctypes.c_int, "experts local_experts top_k max_items"),
        *fields(ctypes.c_int, "up_warps up_items prefetch_down down_warps down_splits"),
    )


def moe(
    x: torch.Tensor,
    weights: MoeWeights,
    *,
    is_padding: torch.Tensor | None = None,
    upcoming: torch.Tensor | None = None,
    settings: Settings | None = None,
) -> torch.Tensor:
    """This rank's part of the block's output. Padded rows reach no routed expert and give zeros.

    `upcoming` is the weight tensor that the caller will use next; some of it is fetched into L2.
    """
    tokens = x.shape[0]
    require(tokens <= MAX_TOKENS, f"there are over {MAX_TOKENS} tokens")
    require(
        is_padding is None or is_dense(is_padding, torch.bool, tokens),
        "the padding mask is not one bool per token",
    )
    settings = settings or tuned(x.device, weights.up.is_fp8, tokens)
    logits, shared_logits = linear(
        x, weights.router, weights.shared_gate, dtype=torch.float32, settings=_ROUTER_SETTINGS
    )

    pairs, width = tokens * (weights.top_k + 1), weights.down.depth
    max_items = _max_items(tokens, weights)
    items = x.new_empty((max_items, _ITEM_WORDS), dtype=torch.int32)
    pair_weights = x.new_empty(pairs, dtype=torch.float32)
    activations = x.new_empty((pairs, width))
    out = x.new_empty(x.shape)
    splits = min(settings.down_splits, _down_chunks(weights), _MAX_DOWN_RESULTS // pairs)
    matrices = (weights.up, weights.shared_up, weights.down, weights.shared_down)
    params = _Params(
        *map(address, (x, logits, shared_logits, weights.expert_map, is_padding)),
        *(matrix.params() for matrix in matrices),
        *map(address, (items, pair_weights, activations, out)),
        while_routing=_stretch(upcoming, 0, settings.routing_mib),
        while_summing=_stretch(upcoming, settings.routing_mib, settings.summing_mib),
        x_stride=x.stride(0),
        tokens=tokens,
        hidden=weights.up.depth,
        width=width,
        shared_width=weights.shared_down.depth,
        up_before_gate=weights.up_before_gate,
        experts=weights.router.rows,
        local_experts=weights.local_experts,
        top_k=weights.top_k,
        max_items=max_items,
        up_warps=warps_for(weights.up.depth // weights.up.chunk, settings.up_chunks),
        up_items=settings.up_items,
        prefetch_down=settings.prefetch_down,
        down_warps=min(settings.down_items, _MAX_DOWN_WARPS // splits) * splits,
        down_splits=splits,
    )
    for kernel in ("moe_route", "moe_up", "moe_down"):
        launch(kernel, params, x.device)
    return out


def _max_items(tokens: int, weights: MoeWeights) -> int:
    """Each expert has at most one item that is not full, and no item is empty."""
    routed_pairs = tokens * weights.top_k
    routed = min(routed_pairs, weights.local_experts + routed_pairs // _ITEM_PAIRS)
    return -(-tokens // _ITEM_PAIRS) + routed


def _down_chunks(weights: MoeWeights) -> int:
    """How many loads span the shared expert's width, which is the smaller."""
    widths = (weights.down.depth, weights.shared_down.depth)
    return weights.shared_down.depth // max(math.gcd(weights.down.chunk, *widths), BLOCK)


def _stretch(tensor: torch.Tensor | None, start_mib: int, mib: int) -> _Upcoming:
    if tensor is None or not tensor.is_contiguous() or tensor.data_ptr() % 16:
        return _Upcoming()
    start = min(start_mib << 20, tensor.nbytes)
    return _Upcoming(tensor.data_ptr() + start, min(mib << 20, tensor.nbytes - start))
