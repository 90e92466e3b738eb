"""A MoE block from the norm before it to the next projection's FP8 input, apart and together."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from benchmarks.failures import carry_on, keeps_earlier_rows
from scripts.harness.inputs import activations, moe_weights, relative_error
from scripts.harness.timing import graph_microseconds
from vllm_graft.kernels.grouped_moe.between_norms import add_norm_experts
from vllm_graft.kernels.grouped_moe.launcher import grouped_moe
from vllm_graft.kernels.grouped_moe.reference import grouped_moe_reference
from vllm_graft.kernels.moe.weights import MoeWeights
from vllm_graft.kernels.norm.launcher import add_norm
from vllm_graft.kernels.norm.quantizing import Norm, Normed, add_norm_into, quantize
from vllm_graft.kernels.norm.reference import add_norm_reference

TOKENS = (192, 384, 768, 1664, 4096)
COLUMNS = {
    "Tokens": "{tokens}",
    "Launches": "{way}",
    "us a layer": "{microseconds:.1f}",
    "Median row's error": "{error:.5f}",
    "Note": "{note}",
}
_SMALL_BATCHES, _NORMS_IN_A_CHAIN, _CHECKED_ROWS = (64, 128), 40, 64

# From x and the residual, which it may overwrite, to the next norm's result in BF16.
Layer = Callable[[torch.Tensor, torch.Tensor, Norm, MoeWeights], torch.Tensor]


@keeps_earlier_rows
def measure_prompt_norms(
    batches: Sequence[int] = TOKENS, device: str = "cuda", layers: int = 4, **sizes: int
) -> Iterator[dict[str, Any]]:
    torch.manual_seed(0)
    card = torch.device(device)
    model = [moe_weights(card, True, **sizes) for _ in range(layers)]
    for weights in model:  # Some experts are favoured, as in a trained model.
        weights.router.values.mul_((0.3 * activations(card, weights.router.rows, 1)).exp())
    hidden = model[0].up.depth
    norm = Norm(activations(card, hidden, std=0.1), 1e-6)
    for tokens in batches:
        inputs = activations(card, 2, tokens, hidden)
        x, residual = inputs[:, :_CHECKED_ROWS].clone()
        block = grouped_moe_reference(add_norm(x, residual, *norm), model[0])
        exact, _ = add_norm_reference(block, residual, *norm)
        yield _row(tokens, "apart", _apart, inputs, norm, model, exact)
        yield _row(tokens, "together", _together, inputs, norm, model, exact)
    chain = model[:1] * _NORMS_IN_A_CHAIN
    norm_apart = functools.partial(_after, _stock_quantize)
    for tokens in _SMALL_BATCHES:
        inputs = activations(card, 2, tokens, hidden)
        exact, _ = add_norm_reference(*inputs[:, :_CHECKED_ROWS], *norm)
        yield _row(
            tokens, "a norm, then stock's quantisation", norm_apart, inputs, norm, chain, exact
        )
        yield _row(tokens, "a quantising norm alone", _norm_together, inputs, norm, chain, exact)
    for tokens in (*_SMALL_BATCHES, *batches):
        inputs = activations(card, 2, tokens, 2 * hidden)
        wide = Norm(norm.weight.repeat(2), norm.epsilon)
        exact, _ = add_norm_reference(*inputs[:, :_CHECKED_ROWS], *wide)
        for name, step in (("stock's", _stock_quantize), ("our", quantize)):
            way, layer = f"a wide norm, then {name} quantisation", functools.partial(_after, step)
            yield _row(tokens, way, layer, inputs, wide, chain, exact)


def _row(
    tokens: int,
    way: str,
    layer: Layer,
    inputs: torch.Tensor,
    norm: Norm,
    model: Sequence[MoeWeights],
    exact: torch.Tensor,
) -> dict[str, Any]:
    def chain(length: int = len(model)) -> torch.Tensor:
        x, residual = inputs.clone()
        for weights in model[:length]:
            x = layer(x, residual, norm, weights)
        return x

    row = {"tokens": tokens, "way": way, "microseconds": torch.nan, "error": torch.nan, "note": ""}
    try:
        errors = sorted(map(relative_error, chain(1), exact))
        row["error"] = errors[len(errors) // 2]
        row["microseconds"] = graph_microseconds(chain, 21) / len(model)
    except Exception as error:  # The other ways are still worth their figures.
        carry_on()
        row["note"] = repr(error)[:200]
    return row


def _apart(x: torch.Tensor, residual: torch.Tensor, norm: Norm, weights: MoeWeights) -> Any:
    block = grouped_moe(_stock_norm(x, residual, norm), weights)
    return _stock_quantize(_stock_norm(block, residual, norm))


def _together(x: torch.Tensor, residual: torch.Tensor, norm: Norm, weights: MoeWeights) -> Any:
    out = Normed.empty(x, bf16=True, fp8=True)
    add_norm_experts(x, residual, norm, weights).add_norm_into(out, residual, norm)
    return out.rows


def _norm_together(x: torch.Tensor, residual: torch.Tensor, norm: Norm, _: MoeWeights) -> Any:
    out = Normed.empty(x, bf16=True, fp8=True)
    add_norm_into(out, x, residual, norm)
    return out.rows


def _after(
    step: Callable[[torch.Tensor], object],
    x: torch.Tensor,
    residual: torch.Tensor,
    norm: Norm,
    _: MoeWeights,
) -> Any:
    """The norm stands for the kernel before an output projection."""
    normed = add_norm(x, residual, *norm)
    step(normed)
    return normed


def _stock_norm(x: torch.Tensor, residual: torch.Tensor, norm: Norm) -> torch.Tensor:
    from flashinfer.norm import gemma_fused_add_rmsnorm

    gemma_fused_add_rmsnorm(x, residual, *norm)
    return x


def _stock_quantize(x: torch.Tensor) -> torch.Tensor:
    """Only its time counts."""
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

    per_token_group_quant_fp8(x, 128, column_major_scales=True, use_ue8m0=False)
    return x
