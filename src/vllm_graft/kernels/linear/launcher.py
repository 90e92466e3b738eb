"""Launches linear.cu."""

import ctypes

import torch

from vllm_graft.kernels.library import fields, is_token_rows, launch, require
from vllm_graft.kernels.matrix import Matrix, MatrixParams
from vllm_graft.kernels.settings import Settings, multiprocessors, tuned

_TILE_ROWS = 16
_TALL_ROWS = 4096
_VOCABULARY_ROWS = 32768
# So large a matrix is bound by memory alone, and many short blocks even out the multiprocessors.
_VOCABULARY_SETTINGS = Settings(tall_stages=2, tall_blocks=30, tall_alone=False)


class _Projection(ctypes.Structure):
    _fields_ = (
        ("matrix", MatrixParams),
        ("out", ctypes.c_void_p),
        *fields(ctypes.c_int, "rows blocks"),
    )


class _Params(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "x"),
        *fields(_Projection, "first second"),
        *fields(ctypes.c_int, "x_stride tokens depth float_out stages groups alone"),
    )


def linear(
    x: torch.Tensor,
    weights: Matrix,
    rider: Matrix | None = None,
    *,
    dtype: torch.dtype = torch.bfloat16,
    settings: Settings | None = None,
) -> list[torch.Tensor]:
    """Returns [x @ weights.T], followed by x @ rider.T if there is a rider."""
    require(
        rider is None or (not rider.is_fp8 and rider.depth == weights.depth),
        "the rider is not BF16 of the same depth",
    )
    require(is_token_rows(x, weights.depth), "x is not BF16 rows of the weights' depth")
    require(dtype in (torch.bfloat16, torch.float32), "the output is neither BF16 nor FP32")
    tokens = x.shape[0]
    if settings is None and weights.rows > _VOCABULARY_ROWS:
        settings = _VOCABULARY_SETTINGS
    settings = settings or tuned(x.device, weights.is_fp8, tokens)
    if weights.rows > _TALL_ROWS:
        stages, groups, alone = settings.tall_stages, settings.tall_groups, settings.tall_alone
    else:
        stages, groups, alone = settings.short_stages, settings.short_groups, settings.short_alone

    matrices = [weights] if rider is None else [weights, rider]
    outputs = [x.new_empty((tokens, matrix.rows), dtype=dtype) for matrix in matrices]
    blocks = [-(-matrix.rows // _TILE_ROWS) for matrix in matrices]
    if weights.rows > _TALL_ROWS:
        room = settings.tall_blocks * multiprocessors(x.device) - sum(blocks[1:])
        blocks[0] = min(blocks[0], max(room, 1))
    projections = [
        _Projection(matrix.params(), out.data_ptr(), matrix.rows, count)
        for matrix, out, count in zip(matrices, outputs, blocks, strict=True)
    ]
    params = _Params(
        x.data_ptr(),
        *projections,
        x_stride=x.stride(0),
        tokens=tokens,
        depth=weights.depth,
        float_out=dtype == torch.float32,
        stages=stages,
        groups=groups,
        alone=alone,
    )
    launch("linear", params, x.device)
    return outputs
