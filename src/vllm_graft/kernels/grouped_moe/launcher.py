"""Launches the large-batch MoE block: route.cu, up.cu and down.cu, from one call."""

import ctypes
import itertools

import torch

from vllm_graft.kernels.library import address, fields, is_dense, is_token_rows, launch, require
from vllm_graft.kernels.matrix import BLOCK, MatrixParams
from vllm_graft.kernels.moe.weights import MoeWeights
from vllm_graft.kernels.settings import multiprocessors

_UNIT_ROWS = 128
_UNIT_COLUMNS = 256
_COUNTER_BYTES = 32
_ALIGNMENT = 256


class _Params(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "x router shared_gate expert_map is_padding"),
        *fields(MatrixParams, "up shared_up down shared_down"),
        *fields(ctypes.c_void_p, "out counters lists pair_weights inputs input_scales"),
        *fields(ctypes.c_void_p, "activations activation_scales logits results"),
        *fields(ctypes.c_int, "x_stride tokens hidden width shared_width up_before_gate"),
        *fields(ctypes.c_int, "experts local_experts top_k parts multiprocessors"),
    )


def supports(weights: MoeWeights) -> bool:
    return weights.up.is_fp8 and weights.up.depth % _UNIT_COLUMNS == 0


def grouped_moe(
    x: torch.Tensor, weights: MoeWeights, *, is_padding: torch.Tensor | None = None
) -> torch.Tensor:
    """This rank's part of the block's output. Padded rows reach no routed expert and give zeros."""
    hidden = weights.up.depth
    require(
        supports(weights),
        f"the experts are not FP8 with a hidden size that is a multiple of {_UNIT_COLUMNS}",
    )
    require(is_token_rows(x, hidden), f"the input is not aligned BF16 rows of {hidden}")
    tokens = x.shape[0]
    require(
        is_padding is None or is_dense(is_padding, torch.bool, tokens),
        "the padding mask is not one bool per token",
    )
    parts = _router_parts(tokens, weights, multiprocessors(x.device))
    *starts, end = _workspace_layout(tokens, weights, parts)
    workspace, out = x.new_empty(end, dtype=torch.int8), x.new_empty(x.shape)
    buffers = [workspace.data_ptr() + start for start in starts]
    gates = (weights.router.values, weights.shared_gate.values)
    matrices = (weights.up, weights.shared_up, weights.down, weights.shared_down)
    params = _Params(
        *map(address, (x, *gates, weights.expert_map, is_padding)),
        *(matrix.params() for matrix in matrices),
        address(out),
        *buffers,
        results=buffers[-1],
        x_stride=x.stride(0),
        tokens=tokens,
        hidden=hidden,
        width=weights.down.depth,
        shared_width=weights.shared_down.depth,
        up_before_gate=weights.up_before_gate,
        experts=weights.router.rows,
        local_experts=weights.local_experts,
        top_k=weights.top_k,
        parts=parts,
        multiprocessors=multiprocessors(x.device),
    )
    launch("grouped_moe", params, x.device)
    return out


def _router_columns(weights: MoeWeights) -> int:
    return -(-weights.router.rows // _UNIT_COLUMNS)


def _router_parts(tokens: int, weights: MoeWeights, blocks: int) -> int:
    """The most parts of its depth that the router's product can run side by side."""
    units = -(-tokens // _UNIT_ROWS) * _router_columns(weights)
    steps = weights.router.depth * weights.router.values.element_size() // BLOCK
    return max((n for n in (2, 4, 8) if steps % n == 0 and n * units <= blocks), default=1)


def _workspace_layout(tokens: int, weights: MoeWeights, parts: int) -> list[int]:
    """Where each buffer starts, then the end. The results overwrite the logits."""
    pairs = tokens * (weights.top_k + 1)
    inputs, activations = tokens * weights.up.depth, pairs * weights.down.depth
    logits = parts * tokens * _router_columns(weights) * _UNIT_COLUMNS
    sizes = (
        (2 + weights.local_experts) * _COUNTER_BYTES,
        4 * weights.local_experts * tokens,
        4 * pairs,
        inputs,
        4 * inputs // BLOCK,
        activations,
        4 * activations // BLOCK,
        max(4 * logits, 2 * weights.top_k * inputs),
    )
    return [0, *itertools.accumulate(size + -size % _ALIGNMENT for size in sizes)]
