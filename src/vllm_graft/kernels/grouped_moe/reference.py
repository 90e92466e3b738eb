"""What the large-batch MoE kernels compute: FP64, but for the quantisation that stock does too."""

import torch

from vllm_graft.kernels.linear.reference import linear_reference
from vllm_graft.kernels.matrix import BLOCK, Matrix
from vllm_graft.kernels.moe.reference import moe_reference
from vllm_graft.kernels.moe.weights import MoeWeights


def grouped_moe_reference(x: torch.Tensor, weights: MoeWeights) -> torch.Tensor:
    return moe_reference(x, weights, project_quantized)


def project_quantized(x: torch.Tensor, weights: Matrix) -> torch.Tensor:
    groups = x.double().unflatten(-1, (-1, BLOCK))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    rounded = (groups / scales).to(torch.float8_e4m3fn).double() * scales
    return linear_reference(rounded.flatten(-2), weights)
