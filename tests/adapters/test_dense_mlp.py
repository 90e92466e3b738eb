"""vLLM's dense MLP on our kernels, against transformers."""

import pytest

from tests.adapters.test_family import (  # noqa: F401
    assert_close,
    assert_the_block_agrees,
    kept,
    load,
    refused,
    tokens,
)
from tests.adapters.test_layers import launched

pytestmark = [pytest.mark.vllm(">=0.36.0"), pytest.mark.usefixtures("unbound")]
# ruff: noqa: F811


@pytest.mark.parametrize("weights", ["bf16", "fp8", "compressed-tensors"])
def test_the_mlp_matches_transformers(load, kept, monkeypatch, weights):
    monkeypatch.setenv("VLLM_GRAFT_KERNELS", "require")
    built = load("dense Qwen3.5", weights)
    assert_the_block_agrees(built)
    assert launched() == {"the MLP kernel in 1 layer", "the norm kernel in 1 layer"}
    assert not kept()
    norm, mlp = built.layer.post_attention_layernorm, built.layer.mlp
    assert norm.forward_fused(*tokens(2), mlp.gate_up_proj)[0] is None, "the norm emits FP8"


def test_stock_keeps_large_batches_and_those_that_it_won(load, monkeypatch):
    import torch

    from vllm_graft.adapters import linear
    from vllm_graft.kernels import shapes
    from vllm_graft.kernels.settings import Settings

    table = {
        "fp8 gated projection, 768 x 256": {1: None, 4: Settings(), 32: Settings()},
        "fp8 projection, 256 x 384": {4: Settings(), 8: None},
    }
    monkeypatch.setattr(shapes, "_table", lambda _: table)
    built, x = load("dense Qwen3.5", "fp8"), tokens(6).flatten(0, 1)
    mlp = built.layer.mlp
    taken = [count for count in (1, 3, 4, 33) if mlp.graft_kernel(mlp, x[:count]) is not None]
    assert taken == [4]
    activations = torch.zeros(5, 384).bfloat16()
    assert linear.takes(mlp.down_proj, activations[:4])
    assert not linear.takes(mlp.down_proj, activations)
    assert_close(mlp(x[:6]), built.reference.mlp(x[None, :6].float()))


def test_packed_weights_stay_with_stock(load):
    load("dense Qwen3.5", "awq")
    assert refused()["the MLP kernel"] == "the weights are neither BF16 nor block FP8"


def test_a_shared_expert_is_left_to_its_block(load):
    assert not getattr(load("Qwen3.5", "fp8").layer.mlp.shared_expert, "graft_kernel", None)


@pytest.mark.parametrize(("count", "is_ours"), [(8, True), (9, False)])
def test_a_shape_that_was_never_timed_is_ours_only_for_a_few_tokens(load, count, is_ours):
    from vllm_graft.adapters import linear

    mlp, x = load("dense Qwen3.5", "fp8").layer.mlp, tokens(2).flatten(0, 1)[:count]
    assert (mlp.graft_kernel(mlp, x) is not None) == is_ours
    assert linear.takes(mlp.down_proj, x.new_zeros(count, 384)) == is_ours


@pytest.mark.parametrize(("is_timed", "most"), [(False, 8), (True, 32)])
def test_a_large_projection_takes_over_8_tokens_only_if_it_was_timed(
    load, monkeypatch, is_timed, most
):
    from vllm_graft.adapters import linear
    from vllm_graft.kernels import shapes

    monkeypatch.setattr(linear, "_LARGE", 1)
    monkeypatch.setattr(shapes, "is_timed", lambda *_: is_timed)
    projection = load("dense Qwen3.5", "fp8").layer.linear_attn.in_proj_qkvz
    x = tokens(6).flatten(0, 1)
    assert [linear.takes(projection, x[:count]) for count in (most, most + 1)] == [True, False]
