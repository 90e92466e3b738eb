"""What the head kernels compute, in FP64."""

import torch

from vllm_graft.kernels.heads.launcher import HEAD, Heads


def rotate_reference(
    qkv: torch.Tensor, positions: torch.Tensor, heads: Heads
) -> tuple[torch.Tensor, torch.Tensor]:
    pairs = heads.rotated // 2
    by_axis = heads.angles[positions.expand(3, -1)].double().unflatten(-1, (2, pairs))
    angles = by_axis[0].clone()
    for axis in (1, 2):
        share = slice(axis, 3 * heads.sections[axis], 3)
        angles[..., share] = by_axis[axis][..., share]
    turn = torch.complex(angles[:, None, 0], angles[:, None, 1])

    def rotate(x: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + heads.epsilon) * (1 + gain.double())
        turned = torch.complex(x[..., :pairs], x[..., pairs : 2 * pairs]) * turn
        return torch.cat((turned.real, turned.imag, x[..., 2 * pairs :]), -1).flatten(1)

    gated, keys, _ = _split(qkv, heads)
    return rotate(gated[:, ::2], heads.query_gain), rotate(keys, heads.key_gain)


def gate_reference(attended: torch.Tensor, qkv: torch.Tensor, heads: Heads) -> torch.Tensor:
    return attended.double() * _split(qkv, heads)[0][:, 1::2].flatten(1).sigmoid()


def _split(qkv: torch.Tensor, heads: Heads) -> list[torch.Tensor]:
    counts = [2 * heads.queries, heads.keys, heads.keys]
    return list(qkv.double().unflatten(1, (-1, HEAD)).split(counts, 1))
