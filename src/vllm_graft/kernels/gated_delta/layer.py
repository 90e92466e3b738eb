"""What a gated-delta decode step is given, and the shapes that we support."""

from dataclasses import dataclass

import torch

from vllm_graft.kernels.library import is_aligned, is_dense, require

HEAD = 128
TAPS = 4
MAX_TOKENS_PER_REQUEST = 8
MAX_CLUSTER = 8


@dataclass(frozen=True)
class GatedDeltaWeights:
    conv: torch.Tensor  # [channels, 4]: the queries' channels, then the keys', then the values'.
    a_log: torch.Tensor  # [value heads]
    dt_bias: torch.Tensor  # [value heads]
    norm: torch.Tensor  # [128]
    epsilon: float

    def __post_init__(self) -> None:
        require(is_dense(self.norm, torch.bfloat16, HEAD), f"the norm is not {HEAD} BF16 weights")
        require(
            is_dense(self.conv, torch.bfloat16, self.channels, TAPS),
            f"the convolution is not BF16 with {TAPS} taps",
        )
        require(is_dense(self.a_log, torch.float32, self.value_heads), "A_log is not FP32")
        require(is_dense(self.dt_bias, torch.bfloat16, self.value_heads), "dt_bias is not BF16")
        require(
            self.key_heads > 0 and self.channels == (2 * self.key_heads + self.value_heads) * HEAD,
            f"the heads are not {HEAD} wide",
        )
        sharing, remainder = divmod(self.value_heads, self.key_heads)
        require(
            remainder == 0 and sharing <= MAX_CLUSTER,
            f"a key head is not shared by 1 to {MAX_CLUSTER} value heads",
        )

    @property
    def channels(self) -> int:
        return int(self.conv.shape[0])

    @property
    def value_heads(self) -> int:
        return int(self.a_log.numel())

    @property
    def key_heads(self) -> int:
        return (self.channels // HEAD - self.value_heads) // 2


@dataclass(frozen=True)
class Cache:
    """Pools with one slot per stored state. Slot 0 is the null slot: it is never touched."""

    conv: torch.Tensor  # [slots, 3 + drafts, channels]
    state: torch.Tensor  # [slots, value heads, V, K]

    def check(self, weights: GatedDeltaWeights, tokens_per_request: int) -> None:
        history = self.conv.shape[1]
        require(
            is_dense(self.conv[0], torch.bfloat16, history, weights.channels)
            and history >= TAPS - 2 + tokens_per_request,
            "the conv state is not BF16 [slots, 3 + drafts, channels]",
        )
        require(
            is_dense(self.state[0], torch.float32, weights.value_heads, HEAD, HEAD),
            f"the recurrent state is not FP32 [slots, value heads, {HEAD}, {HEAD}]",
        )
        require(is_aligned(self.conv) and is_aligned(self.state), "the state slots are misaligned")


@dataclass(frozen=True)
class Requests:
    """Which rows and slots each request has. One with a slot id of 0 or less is padding.

    With drafts, a request resumes from slots[accepted - 1] and stores its state after token t in
    slots[t]. Its conv state is always in slots[0].
    """

    slots: torch.Tensor  # [requests, 1 + drafts]
    starts: torch.Tensor | None = None  # [requests + 1]. Without it, request i has row i.
    accepted: torch.Tensor | None = None  # [requests]: tokens accepted in the step before.

    def check(self, tokens: int) -> None:
        count, width = self.slots.shape
        require(
            self.slots.dtype == torch.int32
            and count > 0
            and (width == 1 or self.slots.stride(1) == 1),
            "the slots are not int32 rows",
        )
        require(
            1 <= width <= MAX_TOKENS_PER_REQUEST,
            f"a request does not have 1 to {MAX_TOKENS_PER_REQUEST} slots",
        )
        if self.starts is None:
            require(width == 1 and count <= tokens, "the requests do not have one row each")
        else:
            require(
                is_dense(self.starts, torch.int32, count + 1), "starts is not int32 [requests + 1]"
            )
        require(
            self.accepted is None or is_dense(self.accepted, torch.int32, count),
            "accepted is not one int32 per request",
        )
