"""The routed experts that one rank holds, and the tokens that reach them."""

from dataclasses import dataclass

import torch

from vllm_graft.kernels.library import is_aligned, is_dense, is_token_rows, require
from vllm_graft.kernels.matrix import BLOCK, Matrix
from vllm_graft.kernels.moe.weights import check_routed


@dataclass(frozen=True)
class RoutedWeights:
    """The fields are those of `MoeWeights`."""

    up: Matrix
    down: Matrix
    top_k: int
    expert_map: torch.Tensor | None = None
    up_before_gate: bool = False
    interleaved: bool = False

    def __post_init__(self) -> None:
        local, hidden, width = self.local_experts, self.up.depth, self.down.depth
        require(
            (self.up.values.shape, self.down.values.shape)
            == ((local, 2 * width, hidden), (local, hidden, width)),
            "the experts' weights disagree in shape",
        )
        require(self.up.is_fp8 == self.down.is_fp8, "the experts mix FP8 and BF16 weights")
        check_routed(self, self.experts)

    @property
    def local_experts(self) -> int:
        return int(self.up.values.shape[0])

    @property
    def experts(self) -> int:
        """Over all ranks."""
        return self.local_experts if self.expert_map is None else len(self.expert_map)


@dataclass(frozen=True)
class RoutedTokens:
    values: torch.Tensor  # [tokens, hidden], in BF16, or in FP8 if there are scales.
    scales: torch.Tensor | None  # [tokens, hidden / 128]
    experts: torch.Tensor  # [tokens, top_k] global indices. -1 is no choice, as in a padded row.
    shares: torch.Tensor  # [tokens, top_k]

    def check(self, weights: RoutedWeights) -> None:
        tokens, hidden = len(self.values), weights.up.depth
        if self.scales is None:
            require(is_token_rows(self.values, hidden), f"the tokens are not BF16 rows of {hidden}")
        else:
            require(
                is_dense(self.values, torch.float8_e4m3fn, tokens, hidden)
                and is_aligned(self.values)
                and is_dense(self.scales, torch.float32, tokens, hidden // BLOCK),
                f"the tokens are not FP8 rows of {hidden} with an FP32 scale per {BLOCK} values",
            )
        choices = (tokens, weights.top_k)
        require(
            any(is_dense(self.experts, kind, *choices) for kind in (torch.int32, torch.int64))
            and is_dense(self.shares, torch.float32, *choices),
            f"a token does not have {weights.top_k} integer choices with FP32 shares",
        )
