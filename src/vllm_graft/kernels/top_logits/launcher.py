"""Launches top_logits.cu."""

import ctypes
from dataclasses import dataclass

import torch

from vllm_graft.kernels.library import address, fields, is_token_rows, launch, require
from vllm_graft.kernels.matrix import Matrix
from vllm_graft.kernels.sampling import launcher as sampling
from vllm_graft.kernels.settings import multiprocessors
from vllm_graft.kernels.top_logits.int8_head import BUCKET_ROWS, Int8Head

MAX_TOKENS = 32

_GROUP_TOKENS = 4
_GROUPS = (1, 2, 3, 4, 6, 8)  # Those for which the pass is compiled.
_TOKEN_TERMS = 5
_STAGE_BYTES = 4096
_SHARED_BYTES = 226 * 1024  # Beside the barriers.


@dataclass(frozen=True)
class Tuning:
    """It changes speed only, never a result."""

    warps: int = 8
    stages: int = 4  # Of 4 KiB, for each warp. It gets fewer if the tokens leave no room.
    blocks: int = 1  # Per multiprocessor, in the pass over the copy.
    rescore_blocks: int = 2  # Per multiprocessor.

    def __post_init__(self) -> None:
        require(
            0 < self.warps <= 8 and 0 < self.stages <= 15,
            "the pass takes 1 to 8 warps and 1 to 15 stages",
        )
        require(self.blocks > 0 and self.rescore_blocks > 0, "a launch takes at least one block")


class _Params(ctypes.Structure):
    _fields_ = (
        ("tables", sampling.Params),
        *fields(ctypes.c_void_p, "x head codes row_terms mean column_scales"),
        *fields(ctypes.c_void_p, "levels token_terms uppers winners floors out"),
        *fields(ctypes.c_int, "x_stride depth buckets groups"),
        *fields(ctypes.c_int, "scan_blocks warps stages rescore_blocks"),
    )


def most_tokens(depth: int) -> int:
    """Their levels must leave room for two stages of eight warps."""
    room = (_SHARED_BYTES - 16 * _STAGE_BYTES) // (2 * _GROUP_TOKENS * depth)
    return min(_GROUP_TOKENS * max((n for n in _GROUPS if n <= room), default=0), MAX_TOKENS)


def top_logits(
    x: torch.Tensor,
    head: Matrix,
    copy: Int8Head,
    step: sampling.Step,
    settings: sampling.Settings,
    tuning: Tuning | None = None,
) -> torch.Tensor:
    """x @ head.T as the linear kernel gives it, but -inf for rows that no token's top k can hold.

    A token without a top k, or with a penalty that raises logits, keeps every row.
    """
    require(is_token_rows(x, head.depth), "x is not BF16 rows of the head's depth")
    require(len(x) <= most_tokens(head.depth), f"there are over {most_tokens(head.depth)} tokens")
    copy.check(head)
    tuning, tokens = tuning or Tuning(), len(x)
    groups = min(n for n in _GROUPS if n * _GROUP_TOKENS >= tokens)
    level_bytes = groups * _GROUP_TOKENS * 2 * head.depth
    out = x.new_empty((tokens, head.rows))
    scratch = (
        x.new_empty(level_bytes, dtype=torch.int8),
        x.new_empty((tokens, _TOKEN_TERMS), dtype=torch.float32),
        x.new_empty((tokens, copy.buckets, BUCKET_ROWS)),
        x.new_empty((tokens, copy.buckets), dtype=torch.int32),
        x.new_empty(tokens, dtype=torch.float32),
    )
    count = multiprocessors(x.device)
    params = _Params(
        sampling.tables_params(out, step, settings),
        *map(address, (x, head.values, *copy.tensors, *scratch, out)),
        x_stride=x.stride(0),
        depth=head.depth,
        buckets=copy.buckets,
        groups=groups,
        scan_blocks=min(tuning.blocks * count, -(-copy.buckets // tuning.warps)),
        warps=tuning.warps,
        stages=min(tuning.stages, (_SHARED_BYTES - level_bytes) // (tuning.warps * _STAGE_BYTES)),
        rescore_blocks=min(tuning.rescore_blocks * count, copy.buckets),
    )
    launch("top_logits", params, x.device)
    return out
