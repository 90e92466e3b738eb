"""Stands in for `deep_ep`, which needs several GPUs: one rank of a group whose others are idle.

The sizes and rules are those of deepseek-ai/DeepEP: the recommended configs in
`deep_ep/buffers/legacy.py`, and what `combine` asserts in `csrc/kernels/legacy/internode.cu`.
"""

from typing import NamedTuple

import torch

RANKS_PER_NODE = 8
FORWARDER_WARPS = 24

# Ranks: tokens in an NVLink send, in the NVLink receive buffer, and in an RDMA send, for combine.
_COMBINE_CHUNKS = {
    2: (10, 256, 6),
    4: (9, 256, 6),
    8: (4, 256, 6),
    16: (4, 288, 12),
    **dict.fromkeys((24, 32, 48, 64), (1, 288, 8)),
    96: (1, 480, 8),
    128: (1, 560, 8),
    **dict.fromkeys((144, 160), (2, 720, 8)),
}


class Config(NamedTuple):
    operation: str
    ranks: int


def _recommended(operation: str, ranks: int) -> Config:
    assert ranks in _COMBINE_CHUNKS, f"DeepEP has no config for {ranks} ranks"
    return Config(operation, ranks)


class Buffer:
    """Rank 0. `passed` holds the configs that it was given; None asks for the group's default."""

    def __init__(self, group_size: int):
        self.group_size = group_size
        self.passed: list[Config | None] = []

    @staticmethod
    def get_dispatch_config(ranks: int) -> Config:
        return _recommended("dispatch", ranks)

    @staticmethod
    def get_combine_config(ranks: int) -> Config:
        return _recommended("combine", ranks)

    def get_dispatch_layout(self, topk_idx, num_experts, **_):
        owners = topk_idx // (num_experts // self.group_size)
        in_rank = (owners[..., None] == torch.arange(self.group_size)).any(1)
        per_expert = topk_idx.flatten().bincount(minlength=num_experts)
        return in_rank.sum(0), None, per_expert, in_rank, None

    def dispatch(
        self, x, *, is_token_in_rank, num_tokens_per_expert, topk_idx, topk_weights, config, **_
    ):
        self._accept("dispatch", config)
        here = is_token_in_rank[:, 0]
        counts = num_tokens_per_expert.chunk(self.group_size)[0].tolist()
        local_ids = topk_idx.where(topk_idx < len(counts), -1)
        weights = topk_weights * (local_ids >= 0)
        return x[here], local_ids[here], weights[here], counts, here, None

    def combine(self, x, handle, *, config, **_):
        nvlink_send, nvlink_buffer, rdma_send = _COMBINE_CHUNKS[self._accept("combine", config)]
        if (nodes := self.group_size // RANKS_PER_NODE) > 1:
            warps = max(FORWARDER_WARPS // nodes, 1)
            assert rdma_send >= warps, f"chunks of {rdma_send} tokens for {warps} warps"
            assert nvlink_buffer % nodes == 0, f"{nodes} nodes share {nvlink_buffer} tokens"
            assert nvlink_buffer // nodes > max(rdma_send, nvlink_send)
            assert nvlink_buffer // nodes - warps >= nvlink_send
        combined = x.new_zeros(len(handle), x.shape[1])
        combined[handle] = x
        return combined, None, None

    def _accept(self, operation: str, config: Config | None) -> int:
        self.passed.append(config)
        return (config or _recommended(operation, self.group_size)).ranks
