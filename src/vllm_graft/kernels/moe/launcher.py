"""Launches the MoE block: the router's projection, then route.cu, up.cu and down.cu."""

import ctypes

import torch

from vllm_graft.kernels import shapes
from vllm_graft.kernels.library import address, fields, is_dense, launch, require
from vllm_graft.kernels.linear.launcher import linear
from vllm_graft.kernels.matrix import MatrixParams
from vllm_graft.kernels.moe.weights import Experts, MoeWeights
from vllm_graft.kernels.settings import Settings, multiprocessors, tuned

MAX_TOKENS = 128

_ITEM_PAIRS = 8
_ITEM_WORDS = 5


class Params(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "x logits shared_logits expert_map is_padding"),
        *fields(MatrixParams, "up shared_up down shared_down"),
        *fields(ctypes.c_void_p, "plan pair_weights pair_experts activations out"),
        *fields(ctypes.c_int, "guessed_bytes x_stride tokens hidden width shared_width"),
        *fields(ctypes.c_int, "up_before_gate interleaved experts local_experts top_k max_items"),
        *fields(ctypes.c_int, "up_blocks up_stages up_copies_plan down_warps folds_choice"),
    )


def block_name(weights: MoeWeights) -> str:
    held = "" if weights.expert_map is None else f", {weights.local_experts} here"
    kind = f"block of {weights.top_k} of {weights.router.rows} experts{held}"
    return shapes.name_of(kind, weights.up.is_fp8, weights.up.depth, weights.down.depth)


def default_settings(weights: MoeWeights, tokens: int) -> Settings:
    device = weights.up.values.device
    timed = shapes.settings_of(device, block_name(weights), tokens)
    return timed or tuned(device, weights.up.is_fp8, tokens)


def moe(
    x: torch.Tensor,
    weights: MoeWeights,
    *,
    is_padding: torch.Tensor | None = None,
    settings: Settings | None = None,
    folds_choice: bool = True,
) -> torch.Tensor:
    """This rank's part of the block's output. Padded rows reach no routed expert and give zeros.

    With `folds_choice`, one token needs no route.cu, and gets the same bits.
    """
    tokens = x.shape[0]
    require(tokens <= MAX_TOKENS, f"there are over {MAX_TOKENS} tokens")
    require(
        is_padding is None or is_dense(is_padding, torch.bool, tokens),
        "the padding mask is not one bool per token",
    )
    settings = settings or default_settings(weights, tokens)
    for_router = Settings(short_stages=2, short_groups=settings.router_groups)
    logits = linear(
        x, weights.router, weights.shared_gate, dtype=torch.float32, settings=for_router
    )

    out = x.new_empty(x.shape)
    params, _buffers = routed_params(x, weights, weights.router.rows, out, settings)
    params.logits, params.shared_logits = map(address, logits)
    params.is_padding = address(is_padding)
    params.shared_up, params.shared_down = weights.shared_up.params(), weights.shared_down.params()
    params.shared_width = weights.shared_down.depth
    params.folds_choice = folds_choice and tokens == 1
    for kernel in ("moe_route", "moe_up", "moe_down")[params.folds_choice :]:
        launch(kernel, params, x.device)
    return out


def routed_params(
    x: torch.Tensor, weights: Experts, experts: int, out: torch.Tensor, settings: Settings
) -> tuple[Params, dict[str, torch.Tensor]]:
    """All but the router and the shared expert. Keep the buffers until the launches are queued."""
    tokens = x.shape[0]
    pairs, width = tokens * (weights.top_k + 1), weights.down.depth
    max_items = _most_items(tokens, weights)
    buffers = {
        "plan": x.new_empty(1 + max_items * _ITEM_WORDS, dtype=torch.int32),
        "pair_weights": x.new_empty(pairs, dtype=torch.float32),
        "pair_experts": x.new_empty(pairs, dtype=torch.int32),
        "activations": x.new_empty((pairs, width)),
    }
    params = Params(
        **{name: address(buffer) for name, buffer in buffers.items()},
        x=address(x),
        expert_map=address(weights.expert_map),
        up=weights.up.params(),
        down=weights.down.params(),
        out=address(out),
        guessed_bytes=min(settings.guessed_mib << 20, weights.up.values.nbytes),
        x_stride=x.stride(0),
        tokens=tokens,
        hidden=weights.up.depth,
        width=width,
        up_before_gate=weights.up_before_gate,
        interleaved=weights.interleaved,
        experts=experts,
        local_experts=weights.local_experts,
        top_k=weights.top_k,
        max_items=max_items,
        up_blocks=settings.up_blocks * multiprocessors(x.device),
        up_stages=settings.up_stages,
        up_copies_plan=settings.up_copies_plan,
        down_warps=settings.down_warps,
    )
    return params, buffers


def _most_items(tokens: int, weights: Experts) -> int:
    """Each expert has at most one item that is not full, and no item is empty."""
    routed_pairs = tokens * weights.top_k
    routed = min(routed_pairs, weights.local_experts + routed_pairs // _ITEM_PAIRS)
    return -(-tokens // _ITEM_PAIRS) + routed
