"""The norms that quantise, and the grouped MoE between two of them."""

from dataclasses import replace

import pytest
import torch

from scripts.harness.inputs import activations, matrix, moe_weights, relative_error
from tests.kernels.checks import assert_rows_close, captured
from tests.kernels.test_grouped_moe import SMALL
from vllm_graft.kernels.grouped_moe import launcher
from vllm_graft.kernels.grouped_moe.between_norms import add_norm_experts
from vllm_graft.kernels.grouped_moe.launcher import grouped_moe
from vllm_graft.kernels.grouped_moe.reference import grouped_moe_reference
from vllm_graft.kernels.library import Unsupported
from vllm_graft.kernels.linear.reference import linear_reference
from vllm_graft.kernels.norm.launcher import add_norm
from vllm_graft.kernels.norm.quantizing import Norm, Normed, add_norm_into, quantize
from vllm_graft.kernels.norm.reference import add_norm_reference, dequantize, quantize_reference


def a_norm(device, width):
    return Norm(activations(device, width, std=0.3), 1e-6)


def assert_quantized(out):
    """A tie may round either way, so each value's error is compared, and not its bits."""
    values, scales = quantize_reference(out.rows)
    torch.testing.assert_close(out.scales.double(), scales, rtol=2**-22, atol=0)
    exact = out.rows.double()
    error = (dequantize(out.values, out.scales) - exact).abs()
    assert (error <= (dequantize(values, scales) - exact).abs() + 2**-19 * exact.abs()).all()


@pytest.mark.parametrize("width", [256, 2048, 5120])
def test_the_norm_matches_the_references(device, width):
    x, residual = activations(device, 2, 5, width)
    x[0] = residual[0] = 0
    x[1, :128] *= 2**12
    norm, out = a_norm(device, width), Normed.empty(x, bf16=True, fp8=True)
    expected, total = add_norm_reference(x, residual, *norm)
    alone = Normed.empty(x, bf16=False, fp8=True)
    add_norm_into(alone, x, residual.clone(), norm)
    add_norm_into(out, x, residual, norm)
    assert_rows_close(out.rows, expected)
    assert_rows_close(residual, total)
    assert_quantized(out)
    assert out.scales.stride() == (1, 8)
    assert dequantize(*quantize(out.rows)).equal(dequantize(*out[1:]))
    assert dequantize(*alone[1:]).equal(dequantize(*out[1:]))


def run_block(x, residual, norms, weights, **options):
    out, residual = Normed.empty(x, bf16=True, fp8=True), residual.clone()
    results = add_norm_experts(x, residual, norms[0], weights, **options)
    results.add_norm_into(out, residual, norms[1])
    return out, residual


def assert_block_matches(device, tokens, weights):
    """It is as close to the reference as the separate launches are, which round their sum.

    Both share FP8's far larger error, so over a few rows chance can put either ahead. A GPU adds a
    large batch. The emulator is too slow for that, and repeats one draw.
    """
    batches = [tokens, 2**22 // weights.up.depth] if device.type == "cuda" else [tokens]
    results = [compared_rows(device, count, weights) for count in batches]
    for ours, theirs, reference in torch.cat(results, dim=2):
        assert_rows_close(ours, theirs, roundings=2)
        assert relative_error(ours, reference) <= relative_error(theirs, reference)


def compared_rows(device, tokens, weights):
    """[the norm and the sum; together, apart and exact; tokens; hidden]"""
    hidden = weights.up.depth
    x, residual = activations(device, 2, tokens, hidden, std=0.1)
    norms = a_norm(device, hidden), a_norm(device, hidden)
    out, total = run_block(x, residual, norms, weights)
    assert_quantized(out)

    normed = add_norm(x, residual, *norms[0])
    logits = linear_reference(normed, weights.router).topk(weights.top_k + 1).values
    no_tie = logits[:, -2] - logits[:, -1] > 1e-4
    exact = add_norm_reference(grouped_moe_reference(normed, weights), residual, *norms[1])
    apart = add_norm(grouped_moe(normed, weights), residual, *norms[1]), residual
    sides = [torch.stack(side).double() for side in ((out.rows, total), apart, exact)]
    return torch.stack(sides, dim=1)[:, :, no_tie]


@pytest.mark.parametrize(
    ("tokens", "shape"),
    [
        pytest.param(9, {}, id="experts with no token"),
        pytest.param(200, {"experts": 3}, id="lists of several tiles"),
        pytest.param(20, {"hidden": 768, "width": 256}, id="several columns"),
        pytest.param(9, {"experts": 12, "top_k": 10}, id="many choices"),
        pytest.param(5, {"experts": 256}, id="given logits"),
        pytest.param(5, {"experts": 300}, id="most experts"),
    ],
)
def test_the_block_matches_the_references(device, tokens, shape):
    assert_block_matches(device, tokens, moe_weights(device, True, **SMALL | shape))


def test_a_block_takes_routed_and_shared_units(device, monkeypatch):
    monkeypatch.setattr(launcher, "multiprocessors", lambda _: 2)
    weights = moe_weights(device, True, hidden=512, width=128, experts=3, top_k=1)
    assert_block_matches(device, 140, weights)


@pytest.mark.parametrize("masked", [True, False])
def test_garbage_in_padded_rows_reaches_no_real_row(device, masked):
    weights, (x, residual) = moe_weights(device, True, **SMALL), activations(device, 2, 12, 256)
    norms = a_norm(device, 256), a_norm(device, 256)
    clean, _ = run_block(x, residual, norms, weights)
    x[1], x[3], x[5] = torch.nan, torch.inf, -torch.inf
    is_padding = torch.arange(12, device=device) % 2 == 1
    out, total = run_block(x, residual, norms, weights, is_padding=is_padding if masked else None)
    assert out.rows[::2].equal(clean.rows[::2])
    assert dequantize(*out[1:])[::2].equal(dequantize(*clean[1:])[::2])
    assert total[7::2].equal((x + residual)[7::2]) == masked


def test_bad_arguments_name_their_cause(device):
    weights, (x, residual) = moe_weights(device, True, **SMALL), activations(device, 2, 4, 256)
    norm, out = a_norm(device, 256), Normed.empty(x, bf16=True, fp8=True)
    with pytest.raises(Unsupported, match="rows of the residual's shape"):
        add_norm_into(out, x[:3], residual, norm)
    with pytest.raises(Unsupported, match="scales do not fit"):
        add_norm_into(out._replace(scales=None), x, residual, norm)
    with pytest.raises(Unsupported, match="multiple of 256"):
        quantize(x[:, :128].contiguous())
    wider = moe_weights(device, True, **SMALL | {"width": 256})
    with pytest.raises(Unsupported, match="another width"):
        add_norm_experts(x, residual, norm, replace(weights, up=wider.up, down=wider.down))
    results = add_norm_experts(x, residual, norm, weights)
    with pytest.raises(Unsupported, match="not of the block's shape"):
        results.add_norm_into(Normed(x[:3]), residual[:3], norm)
    results.add_norm_into(out, residual, norm)
    with pytest.raises(Unsupported, match="summed already"):
        results.add_norm_into(out, residual, norm)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [
        pytest.param({}, id="35B"),
        pytest.param({"hidden": 4096, "width": 256, "experts": 512, "top_k": 10}, id="large"),
    ],
)
def test_model_shapes(cuda, shape):
    weights = moe_weights(cuda, True, **shape)
    assert_block_matches(cuda, 129, weights)
    assert_block_matches(cuda, 4099, weights)


@pytest.mark.gpu
@pytest.mark.usefixtures("overlapping")
@pytest.mark.parametrize("tokens", [200, 3000])
def test_a_graph_follows_its_inputs_and_repeats_exactly(cuda, tokens):
    weights, (x, residual) = moe_weights(cuda, True), activations(cuda, 2, tokens, 2048)
    norms = a_norm(cuda, 2048), a_norm(cuda, 2048)

    def twice(between=lambda: None):
        out, total = run_block(x, residual, norms, weights)
        between()
        return run_block(out.rows, total, norms, weights)[0].rows

    twice()
    graph, out = captured(twice)
    for _ in range(20):
        x.normal_()
        graph.replay()
        assert out.equal(twice(torch.cuda.synchronize))


@pytest.mark.gpu
@pytest.mark.vllm(">=0.36.0")
def test_deep_gemm_reads_our_values_as_it_reads_stocks(cuda):
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8
    from vllm.utils.deep_gemm import fp8_gemm_nt

    (x, residual), weights = activations(cuda, 2, 701, 2048), matrix(cuda, True, 12288, 2048)
    out = Normed.empty(x, bf16=True, fp8=True)
    add_norm_into(out, x, residual, a_norm(cuda, 2048))
    stocks = per_token_group_quant_fp8(out.rows, 128, column_major_scales=True, use_ue8m0=False)
    errors, exact = [], linear_reference(out.rows, weights)
    for operand in (out[1:], stocks):
        product = x.new_empty(701, 12288)
        fp8_gemm_nt(
            operand, (weights.values, weights.scales), product, is_deep_gemm_e8m0_used=False
        )
        errors.append(relative_error(product, exact))
    assert errors[0] <= 1.001 * errors[1]  # A few ties may fall either way.
