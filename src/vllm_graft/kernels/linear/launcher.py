"""Launches linear.cu."""

import ctypes

import torch

from vllm_graft.kernels.library import fields, is_token_rows, launch, require
from vllm_graft.kernels.matrix import Matrix, MatrixParams
from vllm_graft.kernels.settings import Settings, tuned, warps_for

_TALL_ROWS = 4096


class _Projection(ctypes.Structure):
    _fields_ = (("matrix", MatrixParams), ("out", ctypes.c_void_p), ("rows", ctypes.c_int))


class _Params(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "x"),
        *fields(_Projection, "first second"),
        *fields(ctypes.c_int, "x_stride tokens depth float_out warps groups"),
    )


def check_linear(weights: Matrix, rider: Matrix | None = None) -> None:
    require(
        weights.depth % weights.chunk == 0,
        f"the weights' depth is not a multiple of {weights.chunk}",
    )
    if rider is not None:
        require(
            not rider.is_fp8 and rider.depth == weights.depth,
            "the second projection is not BF16 of the same depth",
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
    check_linear(weights, rider)
    require(is_token_rows(x, weights.depth), "x is not BF16 rows of the weights' depth")
    require(dtype in (torch.bfloat16, torch.float32), "the output is neither BF16 nor FP32")
    tokens = x.shape[0]
    settings = settings or tuned(x.device, weights.is_fp8, tokens)
    if weights.rows > _TALL_ROWS:
        chunks_per_warp, groups = settings.tall_chunks, settings.tall_groups
    else:
        chunks_per_warp, groups = settings.short_chunks, settings.short_groups

    matrices = [weights] if rider is None else [weights, rider]
    outputs = [x.new_empty((tokens, matrix.rows), dtype=dtype) for matrix in matrices]
    projections = [
        _Projection(matrix.params(), out.data_ptr(), matrix.rows)
        for matrix, out in zip(matrices, outputs, strict=True)
    ]
    params = _Params(
        x.data_ptr(),
        *projections,
        x_stride=x.stride(0),
        tokens=tokens,
        depth=weights.depth,
        float_out=dtype == torch.float32,
        warps=warps_for(weights.depth // weights.chunk, chunks_per_warp),
        groups=groups,
    )
    launch("linear", params, x.device)
    return outputs
