"""Each model and format of the family, loaded by vLLM from a checkpoint, against transformers."""

import contextlib
import logging

import pytest

from tests.adapters.test_layers import launched

pytestmark = [pytest.mark.vllm(">=0.36.0"), pytest.mark.usefixtures("unbound")]

TOKENS = 6
PACKED = "the weights are neither BF16 nor block FP8"
MIXERS = {"the gated-delta kernel in 1 layer", "the gated-delta prefill in 1 layer"}


@pytest.fixture
def load(tmp_path):
    from tests.adapters import checkpoints
    from vllm_graft.adapters import binding

    def load_and_bind(model, weights, prepare=lambda _: None, **sizes):
        built = stack.enter_context(checkpoints.loaded(tmp_path, model, weights, **sizes))
        prepare(built.layer.mlp)
        binding.bind_model(built.model, built.config)
        return built

    with contextlib.ExitStack() as stack:
        yield load_and_bind


def refused():
    from vllm._graft.kernels import settled_outcomes

    outcomes = settled_outcomes()
    return {o["kernel"]: o["detail"] for o in outcomes if not (o["in_use"] or o.get("ready"))}


def tokens(count=1):
    import torch

    from scripts.harness import inputs

    torch.manual_seed(1)
    return inputs.activations(torch.device("cpu"), count, TOKENS, 256)


def prompt_then_decode(config, attention, run):
    """`run` gets all rows but the last as a prompt, and then the last."""
    import torch
    from vllm.forward_context import set_forward_context

    from scripts.harness import inputs
    from scripts.harness.standalone import Row, gated_delta_batch
    from vllm_graft.adapters import gated_delta

    cache = inputs.gated_delta_cache(gated_delta.weights_of(attention), 2)
    attention.kv_cache, outputs = (cache.conv, cache.state), []
    for row in (Row([1], TOKENS - 1), Row([1], 1, computed=TOKENS - 1)):
        batch = gated_delta_batch(config, torch.device("cpu"), [row])
        with set_forward_context({attention.prefix: batch}, config):
            outputs.append(run(slice(row.computed, row.computed + row.tokens)))
    return torch.cat(outputs)


def assert_close(result, reference):
    from tests.kernels.checks import assert_rows_close

    assert_rows_close(result, reference[0].double(), roundings=8)  # One after each kernel.


def assert_the_mixer_agrees(built):
    (x,), attention = tokens(), built.layer.linear_attn
    out = prompt_then_decode(built.config, attention, lambda rows: attention.forward_cuda(x[rows]))
    assert_close(out, built.reference.linear_attn(x[None].float()))


def assert_the_block_agrees(built):
    """The norm before the MLP or the experts, and those."""
    from vllm.forward_context import set_forward_context

    x, residual = tokens(2)
    total = x[None].float() + residual
    with set_forward_context({}, built.config):
        normed, new_residual = built.layer.post_attention_layernorm(x, residual)
        out = built.layer.mlp(normed)
    assert_close(new_residual, total)
    assert_close(normed, built.reference.post_attention_layernorm(total))
    assert_close(out, built.reference.mlp(normed[None].float()))
    return residual


def test_compressed_tensors_gets_every_kernel(load, monkeypatch):
    monkeypatch.setenv("VLLM_GRAFT_KERNELS", "require")
    built = load("Qwen3.5", "compressed-tensors")
    x, residual = tokens(2)
    expected = built.reference(x[None].float() + residual, position_embeddings=None)

    def layer(rows):
        return sum(built.layer(x[rows].clone(), residual[rows].clone(), positions=None))

    assert_close(prompt_then_decode(built.config, built.layer.linear_attn, layer), expected)
    assert launched() == MIXERS | {
        "the MoE kernel in 1 layer",
        "the linear kernel in 2 layers",
        "the norm kernel in 2 layers",
    }


@pytest.mark.parametrize("weights", ["gptq", "awq", "nvfp4"])
def test_packed_weights_stay_with_stock_and_the_rest_is_ours(load, weights):
    built = load("Qwen3.5", weights)
    assert_the_mixer_agrees(built)
    built.layer.input_layernorm(*tokens(2))
    assert launched() == MIXERS | {"the norm kernel in 1 layer"}
    assert refused() == {"the MoE kernel": PACKED, "the linear kernel": PACKED}


def test_each_rank_takes_its_own_heads_of_a_replicated_ba(tmp_path):
    import torch

    from scripts.harness.standalone import one_rank
    from tests.adapters import checkpoints
    from tests.kernels import emulator
    from tests.proofs.test_moe_ranks import as_rank
    from vllm_graft.adapters import binding

    wide = dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 256)
    reference = checkpoints.write(tmp_path, "Qwen3.5", "gptq", **wide)
    config, (x,), total = checkpoints.engine_config(tmp_path, "Qwen3.5"), tokens(), 0
    emulator.load()
    with one_rank(config, tmp_path), torch.no_grad():
        for rank in range(2):
            config.compilation_config.static_forward_context.clear()
            with as_rank(config, rank, expert_parallel=False):
                model = checkpoints.load(config, "Qwen3.5", "gptq")
                binding.bind_model(model, config)
                mixer = model.model.layers[0].linear_attn
                assert (len(mixer.in_proj_ba.weight), len(mixer.A_log)) == (8, 2)
                total += prompt_then_decode(config, mixer, lambda r, m=mixer: m.forward_cuda(x[r]))
        assert_close(total, reference.model.layers[0].linear_attn(x[None].float()))


def test_qwen3_next_gets_all_but_the_gated_delta_kernels(load):
    built = load("Qwen3-Next", "fp8")
    assert assert_the_block_agrees(built).equal(tokens(2)[1]), "the old residual was overwritten"
    (x,), projection = tokens(), built.layer.linear_attn.in_proj_qkvz
    assert_close(projection(x)[0], built.reference.linear_attn.in_proj_qkvz(x[None].float()))
    assert launched() == {f"the {name} kernel in 1 layer" for name in ("MoE", "linear", "norm")}
    assert "interleaved" in refused()["the gated-delta kernel"]


@pytest.fixture
def events(monkeypatch):
    """Qwen4Exp's block makes two as it is built."""
    monkeypatch.setattr("torch.cuda.Event", object)


def test_qwen4_exp_gets_the_gated_delta_kernels_and_the_projections(load, events):
    assert_the_mixer_agrees(load("Qwen4Exp", "fp8"))
    assert launched() == MIXERS | {"the linear kernel in 2 layers"}
    assert set(refused()) == {"the MoE kernel"}  # test_routed_experts.py makes the stock one first.


def test_a_sigmoid_gate_stays_with_stock(load, events):
    load("Qwen4Exp", "fp8", output_gate_type="sigmoid")
    assert refused()["the gated-delta kernel"] == "the gating is not Qwen3.5's"


@pytest.fixture
def kept(monkeypatch, caplog):
    """What the log says that stock code keeps. The small models' projections count as large."""
    from vllm_graft.adapters import left_to_stock

    monkeypatch.setattr(left_to_stock, "LARGE_BYTES", 2**15)
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    start = "graft: stock code keeps "
    with caplog.at_level(logging.INFO, "vllm"):
        yield lambda: [m.removeprefix(start).split()[0] for m in caplog.messages if start in m]


@pytest.mark.parametrize(
    ("model", "sizes", "names"),
    [
        ("Qwen3.5", {}, []),
        ("Qwen3.5", {"tie_word_embeddings": True}, ["lm_head"]),
        (
            "dense Qwen3.5",
            {
                "num_hidden_layers": 2,
                "layer_types": 2 * ["linear_attention"],
                "intermediate_size": 320,
            },
            ["model.layers.*.mlp.gate_up_proj", "model.layers.*.mlp.down_proj"],
        ),
    ],
)
def test_a_large_layer_that_we_never_claim_is_named_and_refuses_no_start(
    load, kept, monkeypatch, model, sizes, names
):
    monkeypatch.setenv("VLLM_GRAFT_KERNELS", "require")
    load(model, "bf16" if "intermediate_size" in sizes else "fp8", **sizes)
    assert kept() == names


def test_each_packed_layer_is_named_once(load, kept):
    load("Qwen3.5", "awq")
    assert [name.removeprefix("model.layers.*.") for name in kept()] == [
        "linear_attn.in_proj_qkvz",
        "linear_attn.out_proj",
        "mlp.shared_expert.gate_up_proj",
        "mlp.experts.routed_experts",
    ]
