"""Launches the large-batch MoE block with the norms on either side of it: between_norms.cu."""

import ctypes
from dataclasses import dataclass

import torch

from vllm_graft.kernels.grouped_moe import launcher
from vllm_graft.kernels.library import address, launch, require
from vllm_graft.kernels.matrix import BLOCK
from vllm_graft.kernels.moe.weights import MoeWeights
from vllm_graft.kernels.norm.quantizing import (
    Norm,
    Normed,
    NormParams,
    norm_params,
    require_rows_like,
)

_LINE_BYTES = 128


class _EdgeParams(ctypes.Structure):
    _fields_ = (
        ("norm", NormParams),
        ("block", launcher.Params),
        ("x", ctypes.c_void_p),
        ("discards", ctypes.c_int),
    )


@dataclass
class Unsummed:
    """Each chosen expert's result for each token. It can be summed once."""

    _params: launcher.Params
    _workspace: torch.Tensor | None

    def add_norm_into(self, out: Normed, residual: torch.Tensor, norm: Norm) -> None:
        """As the function of this name, with the block's output for x."""
        require(self._workspace is not None, "the experts' results have been summed already")
        discards = self._params.results % _LINE_BYTES == 0
        edge = _EdgeParams(norm_params(out, residual, norm), self._params, None, discards)
        require(
            residual.shape == (self._params.tokens, self._params.hidden),
            "the residual is not of the block's shape",
        )
        launch("grouped_leave", edge, residual.device)
        self._workspace = None


def supports(weights: MoeWeights) -> bool:
    return launcher.supports(weights) and weights.shared_down.depth == weights.down.depth


def add_norm_experts(
    x: torch.Tensor,
    residual: torch.Tensor,
    norm: Norm,
    weights: MoeWeights,
    *,
    is_padding: torch.Tensor | None = None,
) -> Unsummed:
    """Adds x to `residual` in place, and runs the experts on the sum's norm."""
    require(supports(weights), "the experts are not FP8, or the shared one has another width")
    require_rows_like(x, residual)
    normed = torch.empty_like(x)
    params, workspace = launcher.block_params(normed, weights, None, is_padding)
    first = norm_params(Normed(normed), residual, norm)
    first.values, first.scales = params.inputs, params.input_scales
    first.token_stride, first.group_stride = params.hidden // BLOCK, 1
    launch("grouped_enter", _EdgeParams(first, params, address(x)), x.device)
    if weights.router.rows % launcher.UNIT_COLUMNS == 0:  # Then cuBLAS gives our layout, sooner.
        logits = _fp32_product(normed, weights.router.values)
        params.router, params.logits, params.parts = None, address(logits), 1
    launch("grouped_experts", params, x.device)
    return Unsummed(params, workspace)


def _fp32_product(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    if x.is_cuda:
        return torch.mm(x, weights.T, out_dtype=torch.float32)
    return x.float() @ weights.float().T  # torch has no such product on a CPU.
