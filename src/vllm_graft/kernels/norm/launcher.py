"""Launches norm.cu, or describes the norm to a kernel that does it on its way."""

import ctypes

import torch

from vllm_graft.kernels.library import address, fields, is_dense, is_token_rows, launch, require


class _Params(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "x residual weight out"),
        *fields(ctypes.c_int, "tokens width"),
        *fields(ctypes.c_float, "epsilon"),
    )


class FoldedNormParams(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "x residual weight sum out"),
        *fields(ctypes.c_float, "epsilon"),
    )


class FoldedNorm:
    """The linear kernel that is given it fills `sum`, and `out` with what `add_norm` would."""

    def __init__(
        self, x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, epsilon: float
    ) -> None:
        _check_operands(x, residual, weight)
        require(self.takes(x, residual), "there are too many tokens to fold their norm")
        self.sum, self.out = torch.empty_like(x), torch.empty_like(x)
        self._tensors, self._epsilon = (x, residual, weight, self.sum, self.out), epsilon

    @staticmethod
    def takes(x: torch.Tensor, residual: torch.Tensor) -> bool:
        is_few = x.dim() == 2 and 0 < len(x) <= 4 and x.numel() <= 8192
        return bool(is_few and x.is_contiguous() and residual.is_contiguous())

    def params(self, out: torch.Tensor) -> FoldedNormParams:
        require(out.is_set_to(self.out), "x is not the folded norm's output")
        return FoldedNormParams(*map(address, self._tensors), self._epsilon)


def check_norm(weight: torch.Tensor) -> None:
    width = weight.numel()
    require(is_dense(weight, torch.bfloat16, width), "the norm's weight is not BF16")
    require(width % 256 == 0 and width <= 8192, "the width is not a multiple of 256 up to 8,192")


def add_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, epsilon: float
) -> torch.Tensor:
    """Adds x to `residual` in place, and returns the sum's RMS norm times (1 + weight)."""
    _check_operands(x, residual, weight)
    out = torch.empty_like(x)
    tensors = (tensor.data_ptr() for tensor in (x, residual, weight, out))
    launch("norm", _Params(*tensors, *x.shape, epsilon), x.device)
    return out


def _check_operands(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor) -> None:
    check_norm(weight)
    for rows in (x, residual):
        require(
            is_token_rows(rows, weight.numel()) and is_dense(rows, x.dtype, *x.shape),
            "x and the residual are not packed BF16 rows of the weight's width",
        )
