"""Launches wide.cu, and says which batches it takes."""

import ctypes
import functools
import itertools

import torch

from vllm_graft.kernels import shapes
from vllm_graft.kernels.library import fields, is_token_rows, launch, require
from vllm_graft.kernels.linear.launcher import matrices_and_outputs
from vllm_graft.kernels.matrix import BLOCK, Matrix, MatrixParams
from vllm_graft.kernels.settings import Settings, multiprocessors

MAX_TOKENS = 512

_TILE_TOKENS = (16, 32, 64, 96, 128)
_GROUP_ROWS = 64
_MAX_GROUPS, _MAX_SPLITS, _MAX_STAGES = 3, 8, 16
_STAGE_ROOM = 226 << 10


class _Projection(ctypes.Structure):
    _fields_ = (
        ("matrix", MatrixParams),
        ("out", ctypes.c_void_p),
        *fields(ctypes.c_int, "rows groups stages"),
    )


class _Params(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "x"),
        *fields(_Projection, "first second"),
        *fields(
            ctypes.c_int, "x_stride tokens depth float_out tile_tokens splits prefetched_steps"
        ),
    )


def shape_name(weights: Matrix) -> str:
    return shapes.name_of("wide projection", weights.is_fp8, weights.rows, weights.depth)


def settings_if_ours(weights: Matrix, tokens: int) -> Settings | None:
    return shapes.settings_if_won(weights.values.device, shape_name(weights), tokens)


def reads(x: torch.Tensor) -> bool:
    """The copy engine wants rows that do not overlap."""
    return len(x) == 1 or x.stride(0) >= x.shape[1]


def wide_linear(
    x: torch.Tensor,
    weights: Matrix,
    rider: Matrix | None = None,
    *,
    dtype: torch.dtype = torch.bfloat16,
    settings: Settings | None = None,
) -> list[torch.Tensor]:
    """Returns [x @ weights.T], followed by x @ rider.T if there is a rider."""
    require(
        is_token_rows(x, weights.depth) and reads(x), "x is not BF16 rows of the weights' depth"
    )
    _, outputs = matrices_and_outputs(x, weights, rider, dtype)
    settings = settings or candidates(weights, len(x))[0]
    tile, groups, stages = settings.wide_tokens, settings.wide_groups, settings.wide_stages
    params = _Params(
        x.data_ptr(),
        _Projection(weights.params(), outputs[0].data_ptr(), weights.rows, groups, stages),
        x_stride=max(x.stride(0), weights.depth),
        tokens=len(x),
        depth=weights.depth,
        float_out=dtype == torch.float32,
        tile_tokens=tile,
        splits=settings.wide_splits,
        prefetched_steps=settings.wide_prefetch,
    )
    if rider is not None:
        room = stages * _stage_bytes(weights.is_fp8, groups, tile)
        own = min(max(room // _stage_bytes(False, 1, tile), 2), _MAX_STAGES)
        params.second = _Projection(rider.params(), outputs[1].data_ptr(), rider.rows, 1, own)
    launch("wide_linear", params, x.device)
    return outputs


def candidates(weights: Matrix, tokens: int) -> tuple[Settings, ...]:
    """Every way to cut the product into blocks, from the one that should be fastest."""
    units = multiprocessors(weights.values.device)
    return _candidates(weights.is_fp8, weights.rows, weights.depth, tokens, units)


@functools.cache
def _candidates(
    is_fp8: bool, rows: int, depth: int, tokens: int, units: int
) -> tuple[Settings, ...]:
    steps = depth // BLOCK

    def cycles(cut: tuple[int, int, int]) -> float:
        """A guess from the card's published rates."""
        tile, groups, splits = cut
        blocks = -(-rows // (groups * _GROUP_ROWS)) * -(-tokens // tile) * splits
        waves = -(-blocks // units)
        is_tight = (
            splits > 2 and blocks > 0.9 * waves * units
        )  # Large clusters fit in fewer places.
        products, widening = 4 * tile * groups, max(250 * groups, 300 + 3 * tile)
        step = max(products, widening, _stage_bytes(is_fp8, groups, tile) / 40)
        exchange = 1200 + 8 * tile * groups if splits > 1 else 0
        return waves * (-(-steps // splits) * step + exchange + 1500) * (1.2 if is_tight else 1)

    enough = min((tile for tile in _TILE_TOKENS if tile >= tokens), default=max(_TILE_TOKENS))
    cuts = itertools.product(
        (tile for tile in _TILE_TOKENS if tile <= enough),
        range(1, _MAX_GROUPS + 1),
        range(1, min(_MAX_SPLITS, steps) + 1),
    )
    return tuple(
        Settings(
            wide_tokens=tile,
            wide_groups=groups,
            wide_splits=splits,
            wide_stages=min(
                _STAGE_ROOM // _stage_bytes(is_fp8, groups, tile), -(-steps // splits), 8
            ),
        )
        for tile, groups, splits in sorted(cuts, key=cycles)
    )


def _stage_bytes(is_fp8: bool, groups: int, tile_tokens: int) -> int:
    return ((1 if is_fp8 else 2) * groups * _GROUP_ROWS + 2 * tile_tokens) * BLOCK
