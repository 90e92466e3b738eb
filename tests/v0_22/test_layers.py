"""The adapters on 0.22.1's real layers, with a GPU's back ends named and our kernels emulated."""

import logging
import operator

import pytest

pytestmark = pytest.mark.vllm("0.22.1")

BUT_MOE = "all kernels but the MoE's: "


def test_an_fp8_decoder_layer_matches_the_references(built, bind):
    import torch
    from vllm.forward_context import set_forward_context

    from scripts.harness import inputs
    from scripts.harness.cases import decode_metadata
    from tests.adapters.test_layers import reference_layer
    from tests.kernels.checks import assert_rows_close
    from vllm_graft.adapters import gated_delta
    from vllm_graft.adapters.v0_22 import moe

    bind()
    layer, attention = built.first, built.first.linear_attn
    cache = inputs.gated_delta_cache(gated_delta.weights_of(attention), 3)
    attention.kv_cache = (cache.conv, cache.state)
    x, residual = inputs.activations(torch.device("cpu"), 2, 3, 256)
    x[2] = torch.nan  # 0.22.1 does not mark padded rows.
    slots = torch.tensor([2, 1, 0], dtype=torch.int32)
    expected = reference_layer(layer, x[:2], residual[:2], cache, slots[:2], moe)
    with set_forward_context({attention.prefix: decode_metadata(slots)}, built.config):
        out, _ = layer(x, residual, positions=None)
    assert_rows_close(out[:2], expected, roundings=8)  # One after each of its kernels.


def test_heads_turn_as_stocks_do_at_an_images_positions(built):
    import torch

    from scripts.harness.inputs import activations
    from tests.kernels.checks import assert_rows_close
    from vllm_graft.adapters.v0_22.decoder import heads_of
    from vllm_graft.kernels.heads.launcher import rotate_heads

    layer = built.last.self_attn
    qkv = activations(torch.device("cpu"), 2, heads_of(layer).qkv_width)
    positions = torch.tensor([[9, 70_000], [90_000, 3], [5, 200_000]])
    gated, keys, _ = qkv.float().unflatten(1, (-1, 256)).split([32, 2, 2], 1)
    normed = (layer.q_norm(gated[:, ::2]).flatten(1), layer.k_norm(keys).flatten(1))
    table = layer.rotary_emb.cos_sin_cache
    ours = rotate_heads(qkv, positions, heads_of(layer))
    stock = layer.rotary_emb.forward_native(positions, *normed)
    layer.rotary_emb.cos_sin_cache = table  # Stock has widened it for these inputs.
    for result, expected in zip(ours, stock, strict=True):
        assert_rows_close(result.view(-1, 256), expected.view(-1, 256).double())


def test_a_large_batch_leaves_the_chain_and_reaches_our_moe_through_the_operator(built, bind):
    import torch
    from vllm.forward_context import set_forward_context

    from scripts.harness.inputs import activations, relative_error
    from vllm_graft.adapters.v0_22.moe import weights_of
    from vllm_graft.kernels.moe.reference import moe_reference

    bind()
    layer, experts = built.first, built.first.mlp.experts
    x = activations(torch.device("cpu"), 129, 256)
    assert layer.graft_kernel(layer, x, x) is None
    with set_forward_context({}, built.config):
        shared, routed = torch.ops.vllm.moe_forward_shared(
            x, x, x, None, experts.runner._encode_layer_name(), 0
        )
    # At this size the activations are rounded to FP8, twice, as in stock.
    assert relative_error(shared + routed, moe_reference(x, weights_of(experts))) < 2**-4


def test_kernels_on_and_off_have_separate_compile_caches(monkeypatch):
    from vllm import envs
    from vllm._graft.identity import installed_kit

    def factors(kernels):
        monkeypatch.setenv("VLLM_GRAFT_KERNELS", kernels)
        return envs.compile_factors()

    assert factors("0") != factors("1")
    assert installed_kit().digest in factors("1").values()


@pytest.mark.parametrize(
    ("setting", "value", "reason"),
    [
        ("config.lora_config", object(), "all kernels: LoRA is on"),
        ("config.kernel_config.moe_backend", "triton", "MoE kernel: a MoE back end was chosen"),
        ("config.model_config.enable_return_routed_experts", True, "routed experts are returned"),
        ("first.mlp.experts.moe_parallel_config.enable_eplb", True, "expert load balancing is on"),
        ("first.mlp.experts.quant_method.block_quant", False, "neither BF16 nor block FP8"),
        ("config.kernel_config.linear_backend", "cutlass", "a linear back end was chosen"),
        ("config.compilation_config.mode", 1, BUT_MOE + "torch.compile wraps the whole model"),
        ("config.compilation_config.pass_config.enable_sp", True, BUT_MOE + "the compiled graph"),
        ("config.cache_config.mamba_ssm_cache_dtype", "float16", BUT_MOE + "the cache is not"),
        ("last.self_attn.rotary_emb.mrope_interleaved", False, BUT_MOE + "the rotary embedding"),
        ("last.layer_scale", True, BUT_MOE + "the layers scale"),
    ],
)
def test_what_is_unsupported_is_named(built, bind, monkeypatch, setting, value, reason):
    owner, _, name = setting.rpartition(".")
    monkeypatch.setattr(operator.attrgetter(owner)(built), name, value)
    with pytest.raises(RuntimeError, match=reason):
        bind()


@pytest.mark.parametrize("cause", ["Model Runner V2", "no full CUDA graphs"])
def test_a_model_that_stays_compiled_keeps_our_moe_and_logs_once(
    built, bind, monkeypatch, caplog, cause
):
    from vllm._graft.kernels import settled_outcomes
    from vllm.config import CUDAGraphMode

    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    monkeypatch.setenv("VLLM_GRAFT_KERNELS", "1")
    if cause == "Model Runner V2":
        monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "1")
    else:
        piecewise = CUDAGraphMode.PIECEWISE
        monkeypatch.setattr(built.config.compilation_config, "cudagraph_mode", piecewise)
    with caplog.at_level(logging.INFO, "vllm"):
        bind()
    (rest,) = (each.message for each in dict.fromkeys(caplog.records) if "graft" in each.name)
    assert BUT_MOE in rest and cause in rest
    (moe,) = (outcome for outcome in settled_outcomes() if outcome.get("ready"))
    assert moe["kernel"] == "the MoE kernel" and moe["detail"].startswith("in 4 layers")
    assert not hasattr(built.model, "graft_chained")
