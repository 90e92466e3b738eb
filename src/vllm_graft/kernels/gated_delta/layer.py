"""What a gated-delta step is given, and the shapes that we support."""

from dataclasses import dataclass

import torch

from vllm_graft.kernels.library import is_aligned, is_dense, is_token_rows, require

HEAD = 128
TAPS = 4
MAX_TOKENS_PER_REQUEST = 8
MAX_CLUSTER = 8
MAX_WINDOW = 32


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
class Ring:
    """The tokens since each slot's state was stored. ring.cuh says what the rows mean.

    With drafts, the caller moves a slot's cursor past the accepted tokens after each step. If the
    step's tokens and the live rows were more than the window, it first drops those rows.
    """

    updates: torch.Tensor  # [slots, value heads, rows, V]
    keys: torch.Tensor  # [slots, key heads, rows, K]
    logs: torch.Tensor  # [slots, value heads, rows]
    cursors: torch.Tensor | None = None  # [slots, 2]: the first live row, and their count.

    def check(self, weights: GatedDeltaWeights, cache: "Cache") -> None:
        rows, heads = self.logs.shape[-1], weights.value_heads
        require(
            is_dense(self.updates[0], torch.float32, heads, rows, HEAD)
            and is_dense(self.keys[0], torch.float32, weights.key_heads, rows, HEAD)
            and is_dense(self.logs[0], torch.float32, heads, rows),
            "the ring is not FP32 rows of updates, keys and decays for each head",
        )
        require(is_aligned(self.updates) and is_aligned(self.keys), "the ring is misaligned")
        require(
            self.cursors is None or is_dense(self.cursors[0], torch.int32, 2),
            "the ring's cursors are not int32 pairs",
        )
        require(
            all(part is None or len(part) >= len(cache.state) for part in vars(self).values()),
            "the ring has fewer slots than the state",
        )
        require(
            cache.step_tokens <= cache.window <= MAX_WINDOW,
            f"the ring's window is not {cache.step_tokens} to {MAX_WINDOW} tokens",
        )


@dataclass(frozen=True)
class Cache:
    """Pools with one slot per stored state. Slot 0 is the null slot: it is never touched."""

    conv: torch.Tensor  # [slots, 3 + drafts, channels]
    state: torch.Tensor  # [slots, value heads, V, K]
    ring: Ring | None = None  # With one, the state is a checkpoint, and a request has one slot.

    @property
    def step_tokens(self) -> int:
        """The most that a request adds to a ring in one step."""
        has_drafts = self.ring is not None and self.ring.cursors is not None
        return int(self.conv.shape[1]) - TAPS + 2 if has_drafts else 1

    @property
    def window(self) -> int:
        """The most rows of a ring that are live at once."""
        return int(self.ring.logs.shape[-1]) - self.step_tokens if self.ring else 0

    def check(self, weights: GatedDeltaWeights, tokens_per_request: int) -> None:
        self.check_history(tokens_per_request)
        require(
            is_dense(self.conv[0], torch.bfloat16, self.conv.shape[1], weights.channels),
            "the conv state is not BF16 [slots, 3 + drafts, channels]",
        )
        require(
            is_dense(self.state[0], torch.float32, weights.value_heads, HEAD, HEAD),
            f"the recurrent state is not FP32 [slots, value heads, {HEAD}, {HEAD}]",
        )
        require(is_aligned(self.conv) and is_aligned(self.state), "the state slots are misaligned")
        if self.ring:
            self.ring.check(weights, self)

    def check_history(self, tokens_per_request: int) -> None:
        require(
            self.conv.shape[1] >= TAPS - 2 + tokens_per_request,
            "the conv state is not BF16 [slots, 3 + drafts, channels]",
        )


@dataclass(frozen=True)
class Requests:
    """Which rows and slots each request has. One with a slot id of 0 or less is padding.

    With drafts, a request resumes from slots[accepted - 1] and stores its state after token t in
    slots[t]. Its conv state is always in slots[0], and so is all else if the cache has a ring.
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


@dataclass(frozen=True)
class Checkpoints:
    """Each sequence also stores its states after so many of its tokens, in a second slot.

    An offset is a multiple of 64. One of 0, or a slot id of 0 or less, asks for none.
    """

    offsets: torch.Tensor  # [sequences]
    slots: torch.Tensor  # [sequences]


@dataclass(frozen=True)
class Sequences:
    """The prompts, or parts of prompts, in a batch. A slot id of 0 or less keeps no state."""

    starts: torch.Tensor  # [sequences + 1], from 0.
    slots: torch.Tensor  # [sequences]
    resumes: torch.Tensor  # [sequences]: whether the slot holds states to go on from.
    checkpoints: Checkpoints | None = None
    rows: torch.Tensor | None = None  # Where others lie between them: each token's row, in order.
    earlier: Checkpoints | None = None  # Second checkpoints, each before its sequence's first.

    def check(self) -> None:
        count = self.slots.numel()
        require(
            self.slots.dtype == torch.int32 and self.slots.dim() == 1 and count > 0,
            "the slots are not one int32 per sequence",
        )
        require(
            is_dense(self.starts, torch.int32, count + 1), "starts is not int32 [sequences + 1]"
        )
        require(is_dense(self.resumes, torch.bool, count), "resumes is not one bool per sequence")
        for checkpoints in filter(None, (self.checkpoints, self.earlier)):
            require(
                all(is_dense(part, torch.int32, count) for part in vars(checkpoints).values()),
                "the checkpoints are not one int32 offset and slot per sequence",
            )
        require(
            self.rows is None or is_dense(self.rows, torch.int64, self.rows.numel()),
            "rows is not one int64 per token",
        )


def output_for(
    qkvz: torch.Tensor, ba: torch.Tensor, weights: GatedDeltaWeights, out: torch.Tensor | None
) -> torch.Tensor:
    """Checks a step's inputs, and its output if the caller has one."""
    tokens, width = qkvz.shape[0], weights.value_heads * HEAD
    require(is_token_rows(qkvz, weights.channels + width), "qkvz is not BF16 rows of q, k, v and z")
    require(
        is_dense(ba, torch.bfloat16, tokens, 2 * weights.value_heads),
        "ba is not packed BF16 rows of b and a",
    )
    if out is None:
        return qkvz.new_empty((tokens, width))
    require(
        is_dense(out, torch.bfloat16, tokens, width) and is_aligned(out),
        "out is not a packed BF16 row for each token",
    )
    return out
