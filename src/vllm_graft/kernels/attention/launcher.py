"""Launches attend.cu and combine.cu."""

import ctypes
from dataclasses import dataclass

import torch

from vllm_graft.kernels.heads.launcher import HEAD, Heads, RotaryParams, count_rows, rotary_params
from vllm_graft.kernels.library import address, fields, is_dense, launch, require
from vllm_graft.kernels.settings import multiprocessors

MAX_REQUESTS = 256
_BAND_REQUESTS = 32
_MAX_NEW_TOKENS = 4  # Of one request.
_MAX_QUERIES = 32  # Of one request, for one key head.
_ROTATED = 64
_RUN = 16


@dataclass(frozen=True)
class Settings:
    """Any values give a right result, though other splits round differently."""

    tile_keys: int = 32  # Or 16.
    # A stage takes 1 KiB of shared memory for each key. Up to 64 KiB in all, a block fits beside
    # those of the projections before and after it, so that all three load early.
    stages: int = 2
    blocks: int = 1  # Per multiprocessor, for each band of requests.
    least_tiles: int = 1  # That a split is cut for.


def default_settings(tokens: int, requests: int) -> Settings:
    """A graph serves every length, so only the batch's shape may choose.

    Few splits leave some multiprocessors idle, so the others keep more keys on their way. With
    drafts or several bands, two blocks on each hide one another's arithmetic and uneven lengths.
    """
    if tokens <= 16:
        return Settings()
    if tokens > requests:
        return Settings(blocks=2)
    return Settings(stages=5) if requests <= _BAND_REQUESTS else Settings(tile_keys=16, blocks=2)


@dataclass(frozen=True)
class Batch:
    """A step's requests. Those without tokens, and rows past the last request's, are padding."""

    starts: torch.Tensor  # [requests + 1]: each request's first row.
    lengths: torch.Tensor  # [requests], with the new tokens.
    pages: torch.Tensor  # [requests, any]
    slots: torch.Tensor  # [tokens]: page * rows of a page + row, or negative to write nothing.
    max_tokens: int  # Of any request.

    def __post_init__(self) -> None:
        count = len(self.lengths)
        require(0 < count <= MAX_REQUESTS, f"there are not 1 to {MAX_REQUESTS} requests")
        require(
            is_dense(self.starts, torch.int32, count + 1)
            and is_dense(self.lengths, torch.int32, count)
            and is_dense(self.slots, torch.int64, len(self.slots)),
            "the starts and lengths are not int32, or the slots are not int64",
        )
        pages = self.pages
        require(
            pages.dim() == 2 and len(pages) >= count and pages.shape[1] > 0,
            "the table of pages lacks a row for some request",
        )
        require(pages.dtype == torch.int32 and pages[0].is_contiguous(), "the pages are not int32")


class _Params(ctypes.Structure):
    _fields_ = (
        ("rotary", RotaryParams),
        *fields(ctypes.c_void_p, "qkv cache starts lengths pages slots means logs out"),
        *fields(ctypes.c_int64, "page_stride head_stride"),
        *fields(ctypes.c_int, "row_stride qkv_stride pages_stride"),
        *fields(ctypes.c_int, "page_rows page_count pages_per_request"),
        *fields(ctypes.c_int, "tokens requests band_requests max_tokens key_heads group"),
        *fields(ctypes.c_int, "splits tile_keys least_tiles stages sharers read_early"),
        *fields(ctypes.c_float, "scale"),
    )


def most_new_tokens(heads: Heads) -> int:
    """How many tokens a request may bring to a step."""
    return min(_MAX_NEW_TOKENS, _MAX_QUERIES // (heads.queries // heads.keys))


def check_heads(heads: Heads) -> None:
    require(heads.rotated == _ROTATED, f"a head does not rotate its first {_ROTATED} values")
    require(
        heads.queries % heads.keys == 0 and most_new_tokens(heads) > 0,
        f"the key heads do not each serve the same number of query heads, up to {_MAX_QUERIES}",
    )


def check_cache(cache: torch.Tensor, heads: Heads) -> None:
    """It is [pages, key heads, rows of a page, key and value]. Only the last must be packed."""
    require(
        cache.dtype == torch.bfloat16
        and cache.shape[1::2] == (heads.keys, 2 * HEAD)
        and cache.dim() == 4
        and cache.stride(3) == 1,
        "the cache is not BF16 rows of a key and its value",
    )
    pages, _, rows, _ = cache.shape
    require(
        rows % _RUN == 0 and 0 < pages * rows < 2**31 and cache.stride(2) < 2**31,
        f"the cache is too large, or its pages are not a multiple of {_RUN} tokens",
    )
    strides = (
        step for size, step in zip(cache.shape[:3], cache.stride(), strict=False) if size > 1
    )
    require(
        not cache.data_ptr() % 16 and not any(step % 8 for step in strides),
        "the cache's rows are not aligned",
    )


def attend(
    qkv: torch.Tensor,
    positions: torch.Tensor,
    heads: Heads,
    cache: torch.Tensor,
    batch: Batch,
    *,
    read_early: bool = False,
    settings: Settings | None = None,
) -> torch.Tensor:
    """Caches the new keys and values, and returns causal attention times its gate.

    With `read_early`, kernels that may still run must write none of the inputs but qkv.
    """
    check_heads(heads)
    check_cache(cache, heads)
    tokens, requests = count_rows(qkv, heads), len(batch.lengths)
    require(len(batch.slots) >= tokens, "a token has no slot")
    require(0 < batch.max_tokens <= most_new_tokens(heads), "a request has too many new tokens")
    settings = settings or default_settings(tokens, requests)
    bands = -(-requests // _BAND_REQUESTS)
    band_requests = -(-requests // bands)
    splits = max(band_requests, settings.blocks * multiprocessors(qkv.device) // heads.keys)
    partials = bands * heads.queries * batch.max_tokens * splits
    means = qkv.new_empty((partials, HEAD), dtype=torch.float32)
    logs, out = means.new_empty(partials), qkv.new_empty((tokens, heads.queries * HEAD))
    params = _Params(
        rotary_params(heads, positions, tokens),
        *map(address, (qkv, cache, batch.starts, batch.lengths, batch.pages, batch.slots)),
        *map(address, (means, logs, out)),
        *cache.stride()[:3],
        qkv_stride=qkv.stride(0),
        pages_stride=batch.pages.stride(0),
        page_rows=cache.shape[2],
        page_count=len(cache),
        pages_per_request=batch.pages.shape[1],
        tokens=tokens,
        requests=requests,
        band_requests=band_requests,
        max_tokens=batch.max_tokens,
        key_heads=heads.keys,
        group=heads.queries // heads.keys,
        splits=splits,
        tile_keys=settings.tile_keys,
        least_tiles=settings.least_tiles,
        stages=settings.stages,
        sharers=8 if tokens <= 4 else 4 if tokens <= 8 else 2,  # All blocks then start at once.
        read_early=read_early,
        scale=HEAD**-0.5,
    )
    launch("attend", params, qkv.device)
    launch("combine_splits", params, qkv.device)
    return out
