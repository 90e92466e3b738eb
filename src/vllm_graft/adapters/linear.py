"""Our linear kernel for the projections into and out of attention and gated delta, and logits."""

from typing import Any

import torch

from vllm_graft.adapters.dispatch import offer_calls
from vllm_graft.kernels.library import is_token_rows, require
from vllm_graft.kernels.linear.launcher import linear
from vllm_graft.kernels.matrix import Matrix

KERNEL = "the linear kernel"
MAX_TOKENS = 32
_MAX_LOGITS = 8  # More would take a second pass over the vocabulary.
BATCHES = f"for up to {MAX_TOKENS} tokens"

_PROJECTIONS = (
    ".linear_attn.in_proj_qkvz",
    ".linear_attn.out_proj",
    ".self_attn.qkv_proj",
    ".self_attn.o_proj",
)
_UNQUANTIZED = ("UnquantizedLinearMethod", "UnquantizedEmbeddingMethod")
# The stock back ends that leave block-FP8 weights as the checkpoint has them.
_PLAIN_LAYOUTS = (
    "CutlassFp8BlockScaledMMKernel",
    "DeepGemmFp8BlockScaledMMKernel",
    "FlashInferFp8DeepGEMMDynamicBlockScaledKernel",
    "TritonFp8BlockScaledMMKernel",
)


def covers(name: str, layer: Any) -> bool:
    if _is_head(layer):
        return type(layer.quant_method).__name__ in _UNQUANTIZED
    return name.endswith(_PROJECTIONS)


def _is_head(layer: Any) -> bool:
    return type(layer).__name__ == "ParallelLMHead"


def bind(layer: Any, config: Any) -> None:
    chosen = config.kernel_config
    require(
        chosen.linear_backend == "auto" and not chosen.linear_backend_per_quant,
        "a linear back end was chosen",
    )
    offer_product(layer)


def offer_product(layer: Any) -> None:
    matrix_of(layer)
    # The quantisation method does the product; the layer keeps the tensor-parallel reduction.
    offer_calls(type(layer.quant_method), "apply")
    layer.quant_method.graft_kernel = _apply


def takes(layer: Any, x: Any) -> bool:
    """Whether our kernel computes this projection of x."""
    return (
        getattr(layer.quant_method, "graft_kernel", None) is not None
        and isinstance(x, torch.Tensor)
        and is_token_rows(x, layer.weight.shape[1])
        and x.shape[0] <= (_MAX_LOGITS if _is_head(layer) else MAX_TOKENS)
    )


def matrix_of(layer: Any) -> Matrix:
    """A linear layer's weights, looked up at each use because vLLM may reload them."""
    require(layer.bias is None, "a projection has a bias")
    method = type(layer.quant_method).__name__
    if method in _UNQUANTIZED:
        return Matrix(layer.weight)
    require(
        method == "Fp8LinearMethod" and layer.quant_method.block_quant,
        "the weights are neither BF16 nor block FP8",
    )
    backend = type(layer.quant_method.fp8_linear).__name__
    require(backend in _PLAIN_LAYOUTS, f"{backend} has repacked the weights")
    return Matrix(layer.weight, layer.weight_scale_inv)


def _apply(method: Any, layer: Any, x: Any, bias: Any = None) -> torch.Tensor | None:
    return linear(x, matrix_of(layer))[0] if bias is None and takes(layer, x) else None
