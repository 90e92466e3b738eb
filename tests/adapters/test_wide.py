"""The wide linear kernel in vLLM's real decoder layer."""

import pytest

from tests.adapters.test_layers import bind, launched, reference_layer  # noqa: F401

pytestmark = pytest.mark.vllm(">0.22.1")
# ruff: noqa: F811


@pytest.fixture
def launches(monkeypatch):
    from vllm_graft.kernels import library

    names, loaded = [], library.load()

    class Counting:
        def __getattr__(self, name):
            names.append(name.removeprefix("graft_"))
            return getattr(loaded, name)

    monkeypatch.setattr(library, "_loaded", Counting())
    return names


@pytest.fixture
def timed(decoder, monkeypatch):
    """As if it had won both projections from 33 to 128 tokens."""
    from vllm_graft.adapters import linear
    from vllm_graft.kernels import shapes
    from vllm_graft.kernels.linear import wide

    mixer = decoder.layer.linear_attn
    table = {
        wide.shape_name(weights): {n: wide.candidates(weights, n)[0] for n in (33, 128)}
        for weights in map(linear.matrix_of, (mixer.in_proj_qkvz, mixer.out_proj))
    }
    monkeypatch.setattr(shapes, "_table", lambda _: table)
    yield
    for layer in decoder.layer.modules():  # Other tests get the same layer.
        vars(layer).pop("graft_wide", None)


def test_a_decoder_layer_matches_the_references(decoder, bind, timed, launches):
    import torch
    from vllm._graft.kernels import settled_outcomes
    from vllm.forward_context import set_forward_context

    from scripts.harness import inputs
    from scripts.harness.cases import decode_metadata
    from tests.kernels.checks import assert_rows_close
    from vllm_graft.adapters import gated_delta, moe

    layer, tokens = bind(), 72
    attention = layer.linear_attn
    torch.manual_seed(0)
    cache = inputs.gated_delta_cache(gated_delta.weights_of(attention), 7)
    attention.kv_cache = (cache.conv, cache.state)
    x, residual = inputs.activations(torch.device("cpu"), 2, tokens, 256)
    slots = (6 - torch.arange(tokens, dtype=torch.int32)).clamp(min=0)
    expected = reference_layer(layer, x, residual, cache, slots, moe)

    metadata = {attention.prefix: decode_metadata(slots)}
    with set_forward_context(metadata, decoder.config, is_padding=slots == 0):
        out, _ = layer(x, residual, positions=None)
    assert_rows_close(out[:6], expected[:6], roundings=8)  # One after each of its kernels.
    assert not out[6:].any()
    assert (launches.count("wide_linear"), launches.count("linear")) == (2, 1)
    running = {o["kernel"]: o["detail"] for o in settled_outcomes() if o["in_use"]}
    assert running["the wide linear kernel"] == "in 2 layers, for 33 to 128 tokens"


def test_the_table_decides(decoder, bind, timed, launches, monkeypatch):
    import torch

    from vllm_graft.adapters import linear
    from vllm_graft.kernels import shapes
    from vllm_graft.kernels.linear import wide

    layer, x = bind(), torch.ones(513, 256, dtype=torch.bfloat16)
    projection = layer.linear_attn.out_proj
    weights = linear.matrix_of(projection)
    won = wide.candidates(weights, 16)[0]
    table = {wide.shape_name(weights): {2: won, 8: won, 40: None, 512: won}}
    monkeypatch.setattr(shapes, "_table", lambda _: table)
    assert [n for n in (1, 9, 33, 40, 511, 512, 513) if linear.takes(projection, x[:n])] == [
        1,
        9,
        512,
    ]
    for tokens in (1, 2, 9):
        projection(x[:tokens])
    assert launches == ["linear", "wide_linear", "linear"]


def test_a_setting_gives_a_small_batch_to_the_grouped_kernel(decoder, bind, launches, monkeypatch):
    import torch

    from vllm_graft.adapters import moe
    from vllm_graft.kernels import shapes
    from vllm_graft.kernels.settings import Settings

    weights = moe.weights_of(bind().mlp.experts)
    table = {moe.block_name(weights): {2: Settings(), 128: Settings(grouped=True)}}
    monkeypatch.setattr(shapes, "_table", lambda _: table)
    for tokens in (2, 3):
        moe.own_part(torch.ones(tokens, 256, dtype=torch.bfloat16), weights)
    assert launches.count("grouped_moe") == weights.up.is_fp8
    assert launches.count("moe_up") == 2 - weights.up.is_fp8


def decode_together(model):
    """72 requests in a graph of 80."""
    import random

    from vllm import SamplingParams

    from scripts.harness.engine import start_engine

    draw, vocabulary = random.Random(0), range(1024)
    limits = {"max_model_len": 512, "max_num_seqs": 80, "max_num_batched_tokens": 2048}
    memory = {"kv_cache_memory_bytes": 2**31, "gpu_memory_utilization": 0.01}
    engine = start_engine(model, [80], 0, max_logprobs=len(vocabulary), **limits, **memory)
    prompts = [draw.sample(vocabulary, 16) for _ in range(72)]
    sampling = SamplingParams(
        seed=0, max_tokens=8, logprobs=len(vocabulary), ignore_eos=True, detokenize=False
    )
    outputs = engine.generate([{"prompt_token_ids": p} for p in prompts], sampling, use_tqdm=False)
    return [
        {
            "tokens": [*prompt, *output.outputs[0].token_ids],
            "logprobs": [
                [step[i].logprob for i in vocabulary] for step in output.outputs[0].logprobs
            ],
        }
        for prompt, output in zip(prompts, outputs, strict=True)
    ]


@pytest.mark.gpu
def test_a_whole_model_is_no_further_from_transformers_than_stock(tmp_path, capfd):
    from scripts.harness.accuracy import mean_error, write_checkpoint
    from scripts.harness.engine import run_job

    reference = write_checkpoint(tmp_path, is_fp8=True)
    errors = {
        side: mean_error(reference, run_job(decode_together, side, None, model=str(tmp_path)))
        for side in ("stock", "ours")
    }
    assert "the wide linear kernel runs in" in capfd.readouterr().err
    print(errors)
    assert errors["ours"] <= errors["stock"]
