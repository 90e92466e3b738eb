"""What the MoE kernels compute, in FP64."""

from collections.abc import Callable

import torch

from vllm_graft.kernels.linear.reference import linear_reference
from vllm_graft.kernels.matrix import Matrix
from vllm_graft.kernels.moe.weights import RUN_ROWS, Experts, MoeWeights

Projection = Callable[[torch.Tensor, Matrix], torch.Tensor]


def moe_reference(
    x: torch.Tensor, weights: MoeWeights, project: Projection = linear_reference
) -> torch.Tensor:
    """This rank's part of the block's output: its routed experts, and its shared shard."""
    logits, chosen = linear_reference(x, weights.router).topk(weights.top_k)
    shared = _expert(project, x, weights.shared_up, weights.shared_down)
    routed = routed_sum(x, chosen, logits.softmax(-1), weights, project)
    return linear_reference(x, weights.shared_gate).sigmoid() * shared + routed


def routed_sum(
    x: torch.Tensor,
    chosen: torch.Tensor,
    shares: torch.Tensor,
    weights: Experts,
    project: Projection,
) -> torch.Tensor:
    if weights.expert_map is not None:
        chosen = weights.expert_map[chosen].where(chosen >= 0, -1)
    out = torch.zeros_like(x, dtype=torch.float64)
    for expert in chosen[(chosen >= 0) & (chosen < weights.local_experts)].unique().tolist():
        tokens, choices = torch.where(chosen == expert)
        up, down = weights.up.expert(expert), weights.down.expert(expert)
        routed = _expert(project, x[tokens], up, down, weights.up_before_gate, weights.interleaved)
        out.index_add_(0, tokens, shares[tokens, choices, None] * routed)
    return out


def _expert(
    project: Projection,
    x: torch.Tensor,
    up: Matrix,
    down: Matrix,
    up_before_gate: bool = False,
    interleaved: bool = False,
) -> torch.Tensor:
    runs = project(x, up).unflatten(-1, (-1, 2, RUN_ROWS if interleaved else down.depth))
    halves = [half.flatten(-2) for half in runs.unbind(-2)]
    gate, value = reversed(halves) if up_before_gate else halves
    return project(torch.nn.functional.silu(gate) * value, down)
