"""What the routed experts compute, in FP64."""

import torch

from vllm_graft.kernels.linear.reference import linear_reference
from vllm_graft.kernels.matrix import BLOCK
from vllm_graft.kernels.moe.reference import Projection, routed_sum
from vllm_graft.kernels.routed.weights import RoutedTokens, RoutedWeights


def routed_reference(
    tokens: RoutedTokens, weights: RoutedWeights, project: Projection = linear_reference
) -> torch.Tensor:
    x = tokens.values.double()
    if tokens.scales is not None:
        x = x * tokens.scales.repeat_interleave(BLOCK, -1)
    return routed_sum(x, tokens.experts.long(), tokens.shares, weights, project)
