"""What the norm kernel computes, in FP64."""

import torch


def add_norm_reference(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, epsilon: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the normed sum, and the sum."""
    total = x.double() + residual.double()
    scale = torch.rsqrt(total.square().mean(-1, keepdim=True) + epsilon)
    return total * scale * (1 + weight.double()), total
