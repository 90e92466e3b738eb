"""vLLM's attention layer on our kernels: by itself against transformers, and in an engine."""

import dataclasses
import logging

import pytest

from tests.adapters.test_family import kept, load, refused  # noqa: F401
from tests.adapters.test_layers import launched

pytestmark = pytest.mark.vllm(">=0.36.0")
# ruff: noqa: F811

KERNEL = "the attention kernel"
SIZES = {
    "layer_types": ["full_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "max_position_embeddings": 256,
}


@pytest.fixture
def build(unbound, load):
    from scripts.harness.attention_inputs import paged_cache
    from scripts.harness.attention_layer import on_flash_attention
    from scripts.harness.geometry import _TEXT

    def build_layer(weights="fp8"):
        with on_flash_attention():
            built = load("Qwen3.5", weights, **SIZES, rope_parameters=_TEXT["rope_parameters"])
        built.attention = built.layer.self_attn
        built.attention.attn.kv_cache = paged_cache("cpu", 2, 5, 16)
        return built

    return build_layer


def step_of(built, requests):
    from scripts.harness.attention_inputs import paged_batch
    from scripts.harness.attention_layer import describe_step

    batch = paged_batch(built.attention.attn.kv_cache, requests)
    return describe_step(built.attention, built.config, batch)


def test_step_after_step_matches_transformers(build, monkeypatch):
    import torch
    from transformers.models.qwen3_5_moe.modeling_qwen3_5_moe import Qwen3_5MoeTextRotaryEmbedding

    from scripts.harness.attention_layer import in_step
    from scripts.harness.inputs import activations
    from tests.adapters.test_family import assert_close

    monkeypatch.setenv("VLLM_GRAFT_KERNELS", "require")
    built, chunks = build(), [4, 3, 4, 4, 2, 1]
    total = sum(chunks)
    x, residual = activations(torch.device("cpu"), 2, total, 256)
    positions = torch.randint(256, (total,)).repeat(3, 1)
    reference = built.reference
    normed = reference.input_layernorm(x[None].float() + residual)
    angles = Qwen3_5MoeTextRotaryEmbedding(reference.self_attn.config)(normed, positions[:, None])
    mask = torch.full((1, 1, total, total), -torch.inf).triu(1)
    expected, _ = reference.self_attn(normed, angles, mask)

    whole, outputs = step_of(built, [(0, total)]), []
    for rows in torch.arange(total).split(chunks):
        step = dataclasses.replace(
            whole,
            max_query_len=len(rows),
            query_start_loc=torch.tensor([0, len(rows)]).int(),
            seq_lens=rows[-1:].int() + 1,
            slot_mapping=whole.slot_mapping[rows],
        )
        with in_step(built.attention, built.config, step):
            hidden, _ = built.layer.input_layernorm(x[rows], residual[rows])
            outputs.append(built.attention(hidden_states=hidden, positions=positions[:, rows]))
    assert_close(torch.cat(outputs), expected)
    assert f"{KERNEL} in 1 layer" in launched()


def test_the_positions_of_an_image_give_stocks_keys(unbound):
    import torch

    from scripts.harness.attention_inputs import paged_batch, paged_cache
    from scripts.harness.attention_layer import attention_layer
    from scripts.harness.inputs import activations
    from tests.kernels import emulator
    from tests.kernels.checks import assert_rows_close
    from vllm_graft.adapters.fused_attention import heads_of
    from vllm_graft.kernels.attention.launcher import attend

    emulator.load()
    cpu, sizes = torch.device("cpu"), {"hidden_size": 128, "num_attention_heads": 2}
    with attention_layer(cpu, sizes) as (layer, _):
        heads, cache = heads_of(layer), paged_cache(cpu, 2, 2, 16)
        qkv, positions = activations(cpu, 4, heads.qkv_width), torch.randint(10**5, (3, 4))
        attend(qkv, positions, heads, cache, paged_batch(cache, [(0, 4)]))
        _, keys, _, _ = layer._project_qkv_gate(qkv.clone(), positions)
    assert heads.sections == (11, 11, 10)
    written = cache[1, :, :4, :256].transpose(0, 1).flatten(1)
    assert_rows_close(written, keys.double(), roundings=3)  # Stock rounds twice.


def test_stock_keeps_other_steps(build, caplog, monkeypatch):
    import torch
    from vllm.config import CUDAGraphMode
    from vllm.forward_context import set_forward_context

    from scripts.harness.attention_layer import in_step

    built = build()
    layer, x = built.attention, torch.zeros(257, 256).bfloat16()

    def is_ours(step, **options):
        count = len(step.slot_mapping)
        with in_step(layer, built.config, step, **options):
            return layer.graft_kernel(layer, torch.arange(count), x[:count]) is not None

    step = step_of(built, [(3, 4)] * 4)
    assert is_ours(step, cudagraph_runtime_mode=CUDAGraphMode.FULL)
    assert not is_ours(step, cudagraph_runtime_mode=CUDAGraphMode.PIECEWISE)
    assert not is_ours(step_of(built, [(3, 5)]))
    assert not is_ours(dataclasses.replace(step, slot_mapping=torch.arange(257)))
    assert not is_ours(dataclasses.replace(step, causal=False))
    with set_forward_context(None, built.config):
        assert layer.graft_kernel(layer, torch.arange(1), x[:1]) is None
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    caplog.set_level(logging.INFO, "vllm")
    layer.attn.kv_cache = layer.attn.kv_cache[:, :, :8]
    assert not is_ours(step)
    assert "not a multiple of 16" in caplog.text
    assert not refused()


@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        ("attention.attn", "impl", object(), "not FlashAttention"),
        ("attention.attn", "kv_cache_torch_dtype", None, "not BF16"),
        ("attention.attn.impl", "sliding_window", (127, 0), "whole context"),
        ("config.parallel_config", "decode_context_parallel_size", 2, "context parallelism"),
        ("config", "kv_transfer_config", object(), "KV connector"),
        ("attention", "supports_fused_qk_norm_rope_gate", False, "not Qwen3.5's"),
    ],
)
def test_stock_keeps_other_configurations(build, owner, name, value, reason):
    import operator

    from vllm_graft.adapters import fused_attention

    built = build()
    del built.attention.graft_kernel
    setattr(operator.attrgetter(owner)(built), name, value)
    assert reason in fused_attention.bind(built.attention, built.config)
    assert not getattr(built.attention, "graft_kernel", None)


def test_a_step_of_several_bands_is_ours(build):
    import torch

    from scripts.harness.attention_inputs import paged_cache
    from scripts.harness.attention_layer import in_step

    built = build()
    layer, x = built.attention, torch.ones(33, 256).bfloat16()
    layer.attn.kv_cache = paged_cache("cpu", 2, 34, 16)
    with in_step(layer, built.config, step_of(built, [(3, 1)] * 33)):
        assert layer.graft_kernel(layer, torch.arange(33), x) is not None


def test_packed_projections_around_it_are_still_named(build, kept):
    assert build("awq").attention.graft_kernel
    assert "model.layers.*.self_attn.qkv_proj" in kept()


@pytest.mark.slow
@pytest.mark.parametrize("drafts", [0, 3])
def test_a_real_engine_scores_as_it_does_without_the_kernels(drafts):
    import torch

    from scripts.harness import host
    from scripts.harness.engine import run_job
    from tests.adapters.fused_attention_job import scored_answers

    if host.device() != "cpu":
        pytest.skip("this vLLM serves on a GPU")
    fused, plain = (
        run_job(scored_answers, "stock", None, is_fused=x, drafts=drafts) for x in (True, False)
    )
    assert (len(fused["layers"]), plain["layers"]) == (2 if drafts else 1, [])
    ours, theirs = torch.tensor(fused["scores"]), torch.tensor(plain["scores"])
    # Only rounding differs. Going on from other tokens differs far more.
    error, limit = (ours - theirs).abs().mean(), (theirs[0] - theirs[1]).abs().mean() / 20
    print(error, limit)
    assert error < limit


@pytest.mark.gpu
@pytest.mark.parametrize("drafts", [0, 3])
def test_a_model_in_graphs_stays_as_close_to_transformers_as_stocks(capfd, drafts):
    from scripts.harness.accuracy import measure_accuracy

    errors = measure_accuracy(is_fp8=True, drafts=drafts, mixed=True)["logprob_error"]
    assert f"{KERNEL} runs in 1 layer" in capfd.readouterr().err
    print(errors)
    assert errors["ours"] <= errors["stock"]


@pytest.mark.gpu
@pytest.mark.parametrize("drafts", [0, 3])
def test_a_crowd_decodes_as_exactly_as_a_few_requests(drafts):
    from scripts.harness.engine import run_job
    from tests.adapters import crowded_attention_job

    gaps = run_job(crowded_attention_job.gaps, "ours", None, drafts=drafts)
    print(gaps)
    assert gaps["crowd"] < 1.5 * gaps["few"] < gaps["others"] / 4
