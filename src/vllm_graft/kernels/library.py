"""Loads the compiled kernels and calls them. The ABI is plain C, so one build serves any torch."""

import ctypes
from pathlib import Path

import torch

from vllm_graft.kernels import build

_loaded: ctypes.CDLL | None = None


class Unsupported(ValueError):
    """A kernel cannot take these arguments, or cannot run here. The message says why."""


class LaunchError(RuntimeError):
    """CUDA refused a launch."""


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise Unsupported(otherwise)


def load(path: Path | None = None) -> ctypes.CDLL:
    """Without a path, the library that was built from this package's sources."""
    global _loaded
    if path is None and _loaded is not None:
        return _loaded
    path = path or build.DEFAULT_FOLDER / build.library_name()
    require(path.exists(), "the kernels are not compiled; run `python -m vllm_graft.kernels.build`")
    try:
        _loaded = ctypes.CDLL(str(path))
    except OSError as error:
        raise Unsupported(f"the compiled kernels do not load: {error}") from None
    return _loaded


def launch(kernel: str, parameters: ctypes.Structure, device: torch.device) -> None:
    """Queues a kernel on the device's current stream, which may be capturing a graph."""
    function = getattr(load(), f"graft_{kernel}")
    function.restype = ctypes.c_char_p
    stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None
    size = ctypes.c_size_t(ctypes.sizeof(parameters))
    if error := function(ctypes.byref(parameters), size, ctypes.c_void_p(stream)):
        raise LaunchError(f"the {kernel} kernel did not launch: {error.decode()}")


def fields(kind: type, names: str) -> list[tuple[str, type]]:
    """A run of same-typed fields in a parameter block."""
    return [(name, kind) for name in names.split()]


def address(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def is_dense(tensor: torch.Tensor, dtype: torch.dtype, *shape: int) -> bool:
    return bool(tensor.dtype == dtype and tensor.shape == shape and tensor.is_contiguous())


def is_aligned(tensor: torch.Tensor) -> bool:
    """Whether every slice along the first dimension starts on a 16-byte boundary."""
    return not (tensor.data_ptr() % 16 or tensor.stride(0) * tensor.element_size() % 16)


def is_token_rows(x: torch.Tensor, width: int) -> bool:
    """Whether x is a non-empty [tokens, width] in BF16 whose rows are aligned."""
    shaped = x.dim() == 2 and x.shape[0] > 0 and x.shape[1] == width and x.stride(1) == 1
    return bool(shaped and x.dtype == torch.bfloat16 and is_aligned(x))
