"""The weights of one MoE block, or of one rank's shard of it, and the shapes that we support."""

from dataclasses import dataclass
from typing import Protocol

import torch

from vllm_graft.kernels.library import is_dense, require
from vllm_graft.kernels.matrix import Matrix

MAX_EXPERTS = 512
MAX_TOP_K = 16
RUN_ROWS = 32


class Experts(Protocol):
    """What a whole block shares with the routed experts alone."""

    @property
    def up(self) -> Matrix: ...
    @property
    def down(self) -> Matrix: ...
    @property
    def top_k(self) -> int: ...
    @property
    def expert_map(self) -> torch.Tensor | None: ...
    @property
    def up_before_gate(self) -> bool: ...
    @property
    def interleaved(self) -> bool: ...
    @property
    def local_experts(self) -> int: ...


@dataclass(frozen=True)
class MoeWeights:
    router: Matrix  # [experts, hidden]
    up: Matrix  # [local experts, 2 * width, hidden]: the gate's rows, then the up projection's.
    down: Matrix  # [local experts, hidden, width]
    shared_gate: Matrix  # [1, hidden]
    shared_up: Matrix  # [2 * shared width, hidden]
    shared_down: Matrix  # [hidden, shared width]
    top_k: int
    expert_map: torch.Tensor | None = None  # Global to local index; -1 for other ranks' experts.
    up_before_gate: bool = False  # The halves of `up` are swapped.
    interleaved: bool = False  # They alternate in runs of RUN_ROWS.

    def __post_init__(self) -> None:
        experts, hidden = self.router.values.shape
        local, width, shared = self.local_experts, self.down.depth, self.shared_down.depth
        projections = (self.up, self.down, self.shared_up, self.shared_down)
        require(
            [tuple(matrix.values.shape) for matrix in (*projections, self.shared_gate)]
            == [
                (local, 2 * width, hidden),
                (local, hidden, width),
                (2 * shared, hidden),
                (hidden, shared),
                (1, hidden),
            ],
            "the block's weights disagree in shape",
        )
        require(not self.router.is_fp8 and not self.shared_gate.is_fp8, "the router is quantised")
        require(
            len({matrix.is_fp8 for matrix in projections}) == 1,
            "the experts mix FP8 and BF16 weights",
        )
        require(shared <= width, "the shared expert is wider than a routed one")
        check_routed(self, experts)

    @property
    def local_experts(self) -> int:
        return int(self.up.values.shape[0])


def check_routed(weights: Experts, experts: int) -> None:
    require(not (weights.interleaved and weights.up.is_fp8), "FP8 experts are interleaved")
    require(experts <= MAX_EXPERTS, f"there are over {MAX_EXPERTS} experts")
    require(
        1 <= weights.top_k <= min(MAX_TOP_K, experts),
        f"a token does not choose 1 to {min(MAX_TOP_K, experts)} experts",
    )
    if weights.expert_map is None:
        require(weights.local_experts == experts, "experts are missing, and there is no expert map")
    else:
        require(
            is_dense(weights.expert_map, torch.int32, experts),
            "the expert map is not one int32 per expert",
        )
