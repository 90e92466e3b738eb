"""What the draft-head kernel computes, and the exact answer that it stands for."""

import torch

from vllm_graft.kernels.draft_head.small_head import SmallHead, rotate
from vllm_graft.kernels.matrix import Matrix

CANDIDATES = 32


def exact_tokens(x: torch.Tensor, head: Matrix) -> torch.Tensor:
    """The first of the largest logits, once they are rounded to BF16."""
    logits = [x.double() @ part.double().T for part in head.values.split(16384)]
    return torch.cat(logits, -1).bfloat16().argmax(-1)


def candidates_reference(x: torch.Tensor, small: SmallHead) -> torch.Tensor:
    """The winners of the best buckets, best first. Scores are compared by their top 20 bits."""
    rotated = rotate(x.float() * small.column_scales)
    largest = rotated.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    rounded = (rotated * (torch.full_like(largest, 127) / largest)).round().double()
    sums = [
        torch.einsum("td,bmd->tbm", rounded, _levels(part).double()).float()
        for part in small.codes.split(256)
    ]
    scores = torch.cat(sums, 1) * small.row_scales
    best, members = (scores.view(torch.int32) & -4096).view(torch.float32).max(-1)
    buckets = best.argsort(descending=True, stable=True)[:, :CANDIDATES]
    return small.rows()[buckets, members.gather(1, buckets)]


def best_tokens_reference(x: torch.Tensor, head: Matrix, small: SmallHead) -> torch.Tensor:
    rows = candidates_reference(x, small).sort().values
    logits = torch.einsum("td,tcd->tc", x.double(), head.values[rows].double()).bfloat16()
    return rows.gather(1, logits.argmax(-1, keepdim=True)).squeeze(1)


def _levels(codes: torch.Tensor) -> torch.Tensor:
    """[buckets, members, depth]"""
    return torch.cat((codes & -16 | 8, codes << 4 | 8), -1).transpose(1, 2).flatten(2)
