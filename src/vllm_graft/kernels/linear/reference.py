"""What the linear kernel computes, in FP64."""

import torch

from vllm_graft.kernels.matrix import Matrix


def linear_reference(x: torch.Tensor, weights: Matrix) -> torch.Tensor:
    return x.double() @ weights.dequantize().T


def gated_linear_reference(x: torch.Tensor, weights: Matrix) -> torch.Tensor:
    gate, up = linear_reference(x, weights).chunk(2, -1)
    return torch.nn.functional.silu(gate) * up
