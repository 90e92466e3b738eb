"""Launches the large-batch MoE block: route.cu, up.cu and down.cu, from one call."""

import ctypes
import itertools

import torch

from vllm_graft.kernels.library import address, fields, is_dense, is_token_rows, launch, require
from vllm_graft.kernels.matrix import BLOCK, MatrixParams
from vllm_graft.kernels.moe.launcher import MAX_TOKENS
from vllm_graft.kernels.moe.weights import Experts, MoeWeights
from vllm_graft.kernels.settings import Settings, multiprocessors

_UNIT_ROWS = 128
UNIT_COLUMNS = 256
_COUNTER_BYTES = 32
_ALIGNMENT = 256
_BUFFERS = "counters lists pair_weights inputs input_scales activations activation_scales logits"


class Params(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "x router shared_gate expert_map is_padding"),
        *fields(MatrixParams, "up shared_up down shared_down"),
        *fields(ctypes.c_void_p, f"out {_BUFFERS} results"),
        *fields(ctypes.c_int, "x_stride tokens hidden width shared_width up_before_gate"),
        *fields(ctypes.c_int, "experts local_experts top_k parts multiprocessors"),
    )


def supports(weights: Experts) -> bool:
    return weights.up.is_fp8 and weights.up.depth % UNIT_COLUMNS == 0


def is_chosen(weights: Experts, tokens: int, settings: Settings) -> bool:
    """Over the small-batch kernels."""
    return tokens > MAX_TOKENS or (settings.grouped and supports(weights))


def grouped_moe(
    x: torch.Tensor, weights: MoeWeights, *, is_padding: torch.Tensor | None = None
) -> torch.Tensor:
    """This rank's part of the block's output. Padded rows reach no routed expert and give zeros."""
    out = x.new_empty(x.shape)
    params, _workspace = block_params(x, weights, out, is_padding)
    launch("grouped_moe", params, x.device)
    return out


def block_params(
    x: torch.Tensor, weights: MoeWeights, out: torch.Tensor | None, is_padding: torch.Tensor | None
) -> tuple[Params, torch.Tensor]:
    """Without `out` nothing is summed, and the workspace keeps the shared expert's results too."""
    _require_supported(weights)
    tokens, hidden = x.shape[0], weights.up.depth
    require(is_token_rows(x, hidden), f"the input is not aligned BF16 rows of {hidden}")
    require(
        is_padding is None or is_dense(is_padding, torch.bool, tokens),
        "the padding mask is not one bool per token",
    )
    parts = _router_parts(tokens, weights, multiprocessors(x.device))
    logits = parts * tokens * _router_columns(weights) * UNIT_COLUMNS
    params, workspace = routed_params(x, weights, weights.router.rows, out, logits)
    params.router, params.parts = address(weights.router.values), parts
    params.shared_gate, params.is_padding = address(weights.shared_gate.values), address(is_padding)
    params.shared_up, params.shared_down = weights.shared_up.params(), weights.shared_down.params()
    params.shared_width = weights.shared_down.depth
    return params, workspace


def routed_params(
    x: torch.Tensor, weights: Experts, experts: int, out: torch.Tensor | None, logits: int = 0
) -> tuple[Params, torch.Tensor]:
    """All but the router and the shared expert. Keep the workspace until the launch is queued."""
    _require_supported(weights)
    *starts, end = _workspace_layout(len(x), weights, logits, weights.top_k + (out is None))
    workspace = x.new_empty(end, dtype=torch.int8)
    buffers = [workspace.data_ptr() + start for start in starts]
    params = Params(
        **dict(zip(_BUFFERS.split(), buffers, strict=True)),
        results=buffers[-1],
        x=address(x),
        expert_map=address(weights.expert_map),
        up=weights.up.params(),
        down=weights.down.params(),
        out=address(out),
        x_stride=x.stride(0),
        tokens=len(x),
        hidden=weights.up.depth,
        width=weights.down.depth,
        up_before_gate=weights.up_before_gate,
        experts=experts,
        local_experts=weights.local_experts,
        top_k=weights.top_k,
        multiprocessors=multiprocessors(x.device),
    )
    return params, workspace


def _require_supported(weights: Experts) -> None:
    require(
        supports(weights),
        f"the experts are not FP8 with a hidden size that is a multiple of {UNIT_COLUMNS}",
    )


def _router_columns(weights: MoeWeights) -> int:
    return -(-weights.router.rows // UNIT_COLUMNS)


def _router_parts(tokens: int, weights: MoeWeights, blocks: int) -> int:
    """The most parts of its depth that the router's product can run side by side."""
    units = -(-tokens // _UNIT_ROWS) * _router_columns(weights)
    steps = weights.router.depth * weights.router.values.element_size() // BLOCK
    fitting = (n for n in (2, 4, 8) if steps % n == 0 and n * units <= blocks)
    return max(fitting, default=1)


def _workspace_layout(tokens: int, weights: Experts, logits: int, results: int) -> list[int]:
    """Where each buffer starts, then the end. The results overwrite the logits."""
    pairs = tokens * (weights.top_k + 1)
    inputs, activations = tokens * weights.up.depth, pairs * weights.down.depth
    sizes = (
        (2 + weights.local_experts) * _COUNTER_BYTES,
        4 * weights.local_experts * tokens,
        4 * pairs,
        inputs,
        4 * inputs // BLOCK,
        activations,
        4 * activations // BLOCK,
        max(4 * logits, 2 * results * inputs),
    )
    return [0, *itertools.accumulate(size + -size % _ALIGNMENT for size in sizes)]
