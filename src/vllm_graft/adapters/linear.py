"""Our linear kernel for the projections into and out of attention and gated delta, and logits."""

from collections.abc import Sequence
from typing import Any

import torch

from vllm_graft.adapters.dispatch import offer_calls
from vllm_graft.adapters.graft import Symbol, note_launch
from vllm_graft.kernels import shapes
from vllm_graft.kernels.library import Unsupported, is_token_rows, require
from vllm_graft.kernels.linear import wide
from vllm_graft.kernels.linear.launcher import linear, shape_name
from vllm_graft.kernels.matrix import Matrix
from vllm_graft.kernels.settings import Settings

KERNEL = "the linear kernel"
WIDE = "the wide linear kernel"
MAX_TOKENS = 32
UNTIMED_TOKENS = 8  # One group, for shapes at which more are likely to lose.
_LARGE = 2**25  # Weights.
_MAX_LOGITS = 8  # More would take a second pass over the vocabulary.
BATCHES = f"for up to {MAX_TOKENS} tokens"

_PROJECTIONS = (
    ".linear_attn.in_proj_qkvz",
    ".linear_attn.out_proj",
    ".self_attn.qkv_proj",
    ".self_attn.o_proj",
)
_HEAD = Symbol("vllm.model_executor.layers.vocab_parallel_embedding:ParallelLMHead", uses="bias")
_UNQUANTIZED = (
    Symbol("vllm.model_executor.layers.linear:UnquantizedLinearMethod", wraps="apply"),
    Symbol(
        "vllm.model_executor.layers.vocab_parallel_embedding:UnquantizedEmbeddingMethod",
        wraps="apply",
    ),
)
_FP8 = Symbol(
    "vllm.model_executor.layers.quantization.fp8:Fp8LinearMethod",
    wraps="apply",
    uses="block_quant fp8_linear process_weights_after_loading",
)
_COMPRESSED = Symbol(
    "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors:"
    "CompressedTensorsLinearMethod",
    wraps="apply",
    since="0.36.0",
)
_COMPRESSED_FP8 = Symbol(
    "vllm.model_executor.layers.quantization.compressed_tensors.schemes."
    "compressed_tensors_w8a8_fp8:CompressedTensorsW8A8Fp8",
    uses="create_weights fp8_linear process_weights_after_loading weight_block_size",
    since="0.36.0",
)
# The stock back ends that leave block-FP8 weights as the checkpoint has them.
_PLAIN_LAYOUTS = (
    Symbol("vllm.model_executor.kernels.linear:CutlassFp8BlockLinearKernel"),
    Symbol("vllm.model_executor.kernels.linear:DeepGemmFp8BlockLinearKernel"),
    Symbol("vllm.model_executor.kernels.linear:FlashInferFp8DeepGemmDynamicBlockLinearKernel"),
    Symbol("vllm.model_executor.kernels.linear:TritonFp8BlockLinearKernel"),
)
_READS = (
    Symbol("vllm.model_executor.layers.linear:LinearBase", uses="quant_method"),
    Symbol("vllm.config.kernel:KernelConfig", uses="linear_backend"),
    Symbol("vllm.config.kernel:KernelConfig", uses="linear_backend_per_quant", since="0.23"),
    # It reads a layer's `requires_unquantized_input`.
    Symbol("vllm.model_executor.layers.fusion.quant_activation:get_input_quant_key", since="0.23"),
)


def is_meant_for(config: Any) -> bool:
    return True


def covers(name: str, layer: Any) -> bool:
    if _HEAD.is_type_of(layer):
        return is_unquantized(layer)
    return name.endswith(_PROJECTIONS)


def is_bound_projection(layer: Any) -> bool:
    return hasattr(layer, "graft_shape") and not _HEAD.is_type_of(layer)


def check_back_end(config: Any) -> None:
    chosen = config.kernel_config
    require(
        chosen.linear_backend == "auto" and not chosen.linear_backend_per_quant,
        "a linear back end was chosen",
    )


def bind(layer: Any, config: Any) -> str:
    check_back_end(config)
    offer_product(layer)
    # For some back ends the norm or the gate before it would emit FP8, and so pass our kernels by.
    layer.requires_unquantized_input = True
    if _HEAD.is_type_of(layer):
        return f"for the logits of up to {_MAX_LOGITS} tokens"
    layer.graft_tokens = most = most_tokens(matrix_of(layer))
    return (
        shapes.describe(layer.weight.device, layer.graft_shape, most) or f"for up to {most} tokens"
    )


def most_tokens(weights: Matrix, *, is_in_mlp: bool = False, is_gated: bool = False) -> int:
    """At 32 tokens, ours has won at no timed shape of an MLP or of a large FP8 projection."""
    may_lose = is_in_mlp or (weights.is_fp8 and weights.rows * weights.depth >= _LARGE)
    is_timed = shapes.is_timed(weights.values.device, shape_name(weights, is_gated))
    return UNTIMED_TOKENS if may_lose and not is_timed else MAX_TOKENS


def offer_product(layer: Any) -> None:
    layer.graft_shape = shape_name(matrix_of(layer))
    # The quantisation method does the product; the layer keeps the tensor-parallel reduction.
    methods = (*_UNQUANTIZED, _FP8, _COMPRESSED)
    method = next(kind for kind in methods if kind.is_type_of(layer.quant_method))
    offer_calls(method, "apply")
    layer.quant_method.graft_kernel = _apply


def takes(layer: Any, x: Any) -> bool:
    """Whether our kernel computes this projection of x."""
    return (
        getattr(layer.quant_method, "graft_kernel", None) is not None
        and isinstance(x, torch.Tensor)
        and is_token_rows(x, layer.weight.shape[1])
        and (_is_small(layer, x) or _wide_settings(layer, x) is not None)
    )


def _is_small(layer: Any, x: torch.Tensor) -> bool:
    most = _MAX_LOGITS if _HEAD.is_type_of(layer) else getattr(layer, "graft_tokens", MAX_TOKENS)
    return len(x) <= most and shapes.is_ours(x.device, getattr(layer, "graft_shape", ""), len(x))


def _wide_settings(layer: Any, x: torch.Tensor) -> Settings | None:
    if not getattr(layer, "graft_wide", False) or not wide.reads(x):
        return None
    return wide.settings_if_ours(matrix_of(layer), len(x))


def matrix_of(layer: Any) -> Matrix:
    """A linear layer's weights, looked up at each use because vLLM may reload them."""
    require(layer.bias is None, "a projection has a bias")
    if is_unquantized(layer):
        return Matrix(layer.weight)
    backend, scales = block_fp8(layer)
    require(
        any(plain.is_type_of(backend) for plain in _PLAIN_LAYOUTS),
        f"{type(backend).__name__} may have repacked the weights",
    )
    return Matrix(layer.weight, scales)


def block_fp8(layer: Any) -> tuple[Any, torch.Tensor]:
    """The stock back end, and the scales, which each format names in its own way."""
    method = layer.quant_method
    if _FP8.is_type_of(method) and method.block_quant:
        return method.fp8_linear, layer.weight_scale_inv
    scheme: Any = (
        layer.scheme if _COMPRESSED.is_required and _COMPRESSED.is_type_of(method) else None
    )
    if _COMPRESSED_FP8.is_type_of(scheme) and scheme.weight_block_size:
        return scheme.fp8_linear, layer.weight_scale
    if isinstance(method, tuple(kind.value for kind in _UNQUANTIZED)):
        raise Unsupported(f"the model has its own product, {type(method).__name__}")
    raise Unsupported("the weights are neither BF16 nor block FP8")


def multiply(layer: Any, x: torch.Tensor, *others: Matrix) -> Sequence[torch.Tensor]:
    """The products of x with a layer that `takes` it and, in the same launch, with `others`."""
    if settings := _wide_settings(layer, x):
        products = wide.wide_linear(x, matrix_of(layer), *others, settings=settings)
        note_launch(WIDE, layer)
        return products
    products = linear(x, matrix_of(layer), *others)
    note_launch(KERNEL, layer)
    return products


def is_unquantized(layer: Any) -> bool:
    return any(method.is_type_of(layer.quant_method) for method in _UNQUANTIZED)


def _apply(method: Any, layer: Any, x: Any, bias: Any = None) -> torch.Tensor | None:
    return multiply(layer, x)[0] if bias is None and takes(layer, x) else None
