"""Weights as the kernels read them, in place: BF16, or FP8 with a scale per 128 x 128 block."""

import ctypes
from dataclasses import dataclass

import torch

from vllm_graft.kernels.library import address, fields, is_aligned, is_dense, require

BLOCK = 128


class MatrixParams(ctypes.Structure):
    _fields_ = fields(ctypes.c_void_p, "values scales")


@dataclass(frozen=True)
class Matrix:
    """[rows, depth], or [experts, rows, depth]."""

    values: torch.Tensor
    scales: torch.Tensor | None = None

    def __post_init__(self) -> None:
        dtype = torch.float8_e4m3fn if self.is_fp8 else torch.bfloat16
        require(self.values.dtype == dtype, "the weights are neither BF16 nor block FP8")
        require(
            self.values.is_contiguous() and is_aligned(self.values),
            "the weights are not packed by rows",
        )
        require(self.depth % BLOCK == 0, f"the weights' depth is not a multiple of {BLOCK}")
        if self.scales is not None:
            blocks = (*self.values.shape[:-2], -(-self.rows // BLOCK), self.depth // BLOCK)
            require(
                is_dense(self.scales, torch.float32, *blocks),
                f"the weights do not have one FP32 scale per {BLOCK} x {BLOCK} block",
            )

    @property
    def is_fp8(self) -> bool:
        return self.scales is not None

    @property
    def rows(self) -> int:
        return int(self.values.shape[-2])

    @property
    def depth(self) -> int:
        return int(self.values.shape[-1])

    def params(self) -> MatrixParams:
        return MatrixParams(address(self.values), address(self.scales))

    def expert(self, index: int) -> "Matrix":
        return Matrix(self.values[index], None if self.scales is None else self.scales[index])

    def dequantize(self, dtype: torch.dtype = torch.float64) -> torch.Tensor:
        if self.scales is None:
            return self.values.to(dtype)
        scales = self.scales.to(dtype).repeat_interleave(BLOCK, -2).repeat_interleave(BLOCK, -1)
        return self.values.to(dtype) * scales[..., : self.rows, :]

    @staticmethod
    def quantize(weights: torch.Tensor) -> "Matrix":
        """Block FP8 as checkpoints have it: each block's largest magnitude becomes 448."""
        blocks = weights.float().unflatten(-1, (-1, BLOCK)).unflatten(-3, (-1, BLOCK))
        scales = blocks.abs().amax((-3, -1), keepdim=True).clamp(min=1e-12) / 448
        values = (blocks / scales).to(torch.float8_e4m3fn).reshape(weights.shape)
        return Matrix(values, scales.squeeze((-3, -1)))
