"""vLLM's real dispatch, combine and shared expert around our kernels, against transformers."""

import pytest

from tests.adapters.test_family import events, load, refused, tokens  # noqa: F401
from tests.adapters.test_layers import launched

pytestmark = [pytest.mark.vllm(">=0.36.0"), pytest.mark.usefixtures("unbound")]

SIZES = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 256}
# For each of two data-parallel ranks: its real tokens, and the padded rows after them.
BATCHES = {
    "unequal": [(5, 0), (2, 0)],
    "padded": [(3, 1), (1, 3)],
    "one rank is idle, with a dummy batch": [(0, 1), (3, 0)],
    "the last rank's experts get no token": [(2, 0), (2, 0)],
    "large": [(135, 0), (6, 3)],
}


def make_kernel(block):
    layer = block.experts.routed_experts
    layer.quant_method.process_weights_after_loading(layer)


def decided_tokens(block, count, experts):
    """Tokens that choose among the first experts, by more than rounding could change."""
    import torch

    x = torch.randn(40 * count + 200, 256).bfloat16()
    logits, chosen = (x.float() @ block.gate.weight.T).topk(3)
    x = x[(logits[:, 1] - logits[:, 2] > 0.1) & (chosen[:, :2] < experts).all(1)]
    assert len(x) >= count
    return x[:count]


def batches_for(block, tensor_ranks):
    import torch

    for name, ranks in BATCHES.items():
        experts = 8 - 4 // tensor_ranks if "no token" in name else 8
        garbage = [torch.full((padded, 256), torch.nan).bfloat16() for _, padded in ranks]
        real = [decided_tokens(block, count, experts) for count, _ in ranks]
        yield name, [(torch.cat(rows), len(rows[0])) for rows in zip(real, garbage, strict=True)]


def watch_products(block):
    """For each step: its tokens, whether the logits are FP32, and whether the shared expert
    passed by stock's product, which would round its input to FP8 on a GPU."""
    import torch

    steps, logits, by_stock = [], [], []

    def end_step(*_):
        steps.append((len(logits[0]), logits.pop().dtype == torch.float32, not by_stock))
        by_stock.clear()

    block.gate.register_forward_hook(lambda _, __, out: logits.append(out[0]))
    for layer in (block.shared_expert.gate_up_proj, block.shared_expert.down_proj):
        layer.register_forward_hook(lambda *_: by_stock.append(True))
    block.register_forward_hook(end_step)
    return steps


@pytest.mark.parametrize(
    ("exchange", "tensor_ranks", "sizes"),
    [
        pytest.param("all-gather", 1, {}, id="DP 2 with EP"),
        pytest.param("DeepEP", 2, {}, id="DP 2 x TP 2 with DeepEP"),
        pytest.param("DeepEP", 1, {}, id="DP 2 with DeepEP", marks=pytest.mark.slow),
        pytest.param("all-gather", 2, {}, id="DP 2 x TP 2 with EP", marks=pytest.mark.slow),
        pytest.param(
            None, 2, {"moe_intermediate_size": 512}, id="DP 2 x TP 2", marks=pytest.mark.slow
        ),
    ],
)
def test_each_rank_gets_the_whole_blocks_output(
    tmp_path, monkeypatch, exchange, tensor_ranks, sizes
):
    import torch
    from vllm.forward_context import set_forward_context

    from tests.adapters import checkpoints, forked_ranks
    from tests.kernels import emulator
    from tests.kernels.checks import assert_rows_close
    from tests.kernels.test_grouped_moe import ROUNDINGS
    from vllm_graft.adapters import binding

    monkeypatch.setenv("VLLM_GRAFT_KERNELS", "require")
    forked_ranks.stand_in_for_cuda(monkeypatch)
    whole = checkpoints.write(tmp_path, "Qwen3.5", "fp8", **SIZES | sizes).model.layers[0].mlp
    layout = {"tensor_parallel_size": tensor_ranks, "enable_expert_parallel": bool(exchange)}
    config = checkpoints.engine_config(tmp_path, "Qwen3.5", data_parallel_size=2, **layout)
    batches = dict(batches_for(whole, tensor_ranks))
    checkpoints.import_back_ends()
    emulator.load()

    def work():
        buffer = forked_ranks.use_deep_ep(config) if exchange == "DeepEP" else None
        model = checkpoints.load(config, "Qwen3.5", "fp8")
        block, outputs = model.model.layers[0].mlp, {}
        make_kernel(block)
        binding.bind_model(model, config)
        steps = watch_products(block)
        for name, batch in batches.items():
            x, real = batch[config.parallel_config.data_parallel_rank]
            counts = torch.tensor([len(rows) for rows, _ in batch], dtype=torch.int32)
            is_padding = torch.arange(len(x)) >= real if tensor_ranks == 1 else None
            with set_forward_context({}, config, len(x), counts, is_padding=is_padding):
                outputs[name] = block(x)[:real]
        assert len(steps) == len(batches)
        assert steps == [(count, count <= 128, count <= 128) for count, _, _ in steps]
        exchanger = block.experts.routed_experts.quant_method.moe_kernel.prepare_finalize
        return outputs, sorted(launched()), type(exchanger).__name__, buffer and buffer.received

    results = forked_ranks.on_each_rank(config, tmp_path, work)
    for rank, (outputs, kernels, exchanger, _) in enumerate(results):
        assert kernels == ["the MoE kernel in 1 layer"]
        assert ("DeepEPHT" if exchange == "DeepEP" else "NaiveDPEP") in exchanger
        for name, batch in batches.items():
            x, real = batch[rank // tensor_ranks]
            if real:
                expected = whole(x[None, :real].float())[0].double()
                assert_rows_close(outputs[name], expected, ROUNDINGS)
    if exchange == "DeepEP":
        received = dict(zip(batches, results[-1][-1], strict=True))
        assert received["the last rank's experts get no token"] == 0


@pytest.fixture
def alone(load, events, monkeypatch):  # noqa: F811
    """Qwen4Exp on one GPU keeps its shared expert outside the block that vLLM hands us."""
    from tests.adapters import forked_ranks

    forked_ranks.stand_in_for_cuda(monkeypatch)
    return load("Qwen4Exp", "fp8", prepare=make_kernel)


def run(built, x):
    from vllm.forward_context import set_forward_context

    with set_forward_context({}, built.config):
        return built.layer.mlp.experts(x, x)


def test_a_block_without_a_shared_expert_gets_our_routed_experts(alone):
    from tests.kernels.checks import assert_rows_close
    from tests.kernels.test_grouped_moe import ROUNDINGS

    whole = alone.reference.mlp
    x = decided_tokens(whole, 5, 8)
    whole.shared_expert.down_proj.weight.zero_()
    assert_rows_close(run(alone, x), whole(x[None].float())[0].double(), ROUNDINGS)
    assert launched() == {"the MoE kernel in 1 layer"}
    assert not refused()


def test_qwen4_exp_starts_under_require_with_its_indexer(load, events, monkeypatch):  # noqa: F811
    """The indexer's narrow norms are named like those in front of a block."""
    from tests.adapters.test_family_engine import OWN_SIZES

    monkeypatch.setenv("VLLM_GRAFT_KERNELS", "require")
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    sizes = OWN_SIZES["Qwen4Exp"] | {"layer_types": ["full_attention"], "rope_parameters": rope}
    built = load("Qwen4Exp", "fp8", make_kernel, **sizes)
    assert built.layer.self_attn.indexer.q_layernorm.weight.shape == (128,)
    assert not refused()


def test_stock_keeps_the_batches_that_it_won(alone, monkeypatch):
    from vllm_graft.adapters import routed_experts
    from vllm_graft.kernels import shapes
    from vllm_graft.kernels.settings import Settings

    runner = alone.layer.mlp.experts
    experts = runner.routed_experts.quant_method.moe_kernel.fused_experts
    name = "fp8 2 of 8 experts, 8 here, all tokens, against {}, 256 x 128"
    table = {
        name.format("TritonExperts"): {2: Settings(), 4: None},
        name.format("FlashInferExperts"): {2: None, 4: Settings()},
    }
    monkeypatch.setattr(shapes, "_table", lambda _: table)
    by_stock = []
    monkeypatch.setattr(
        type(experts), "apply", lambda _, output, **__: by_stock.append(len(output))
    )
    assert routed_experts.bind(runner, alone.config).startswith("for 1 to 2 tokens; stock's")
    for count in (1, 2, 3, 5):
        run(alone, tokens()[0, :count])
    assert by_stock == [3, 5]


def test_flashinfer_keeps_bf16_experts_until_they_are_timed(load, events, monkeypatch):  # noqa: F811
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

    from tests.adapters import forked_ranks
    from vllm_graft.adapters import routed_experts
    from vllm_graft.kernels import shapes
    from vllm_graft.kernels.settings import Settings

    def make_tritons(block):
        block.experts.routed_experts.quant_method.experts_cls = TritonExperts
        make_kernel(block)

    forked_ranks.stand_in_for_cuda(monkeypatch)
    built = load("Qwen4Exp", "bf16", prepare=make_tritons)
    runner, method = built.layer.mlp.experts, built.layer.mlp.experts.routed_experts.quant_method
    method.unquantized_backend = type(method.unquantized_backend).FLASHINFER_CUTLASS
    assert "FlashInfer keeps" in routed_experts.bind(runner, built.config)
    rival = routed_experts.rival_of(runner.routed_experts)
    name = f"bf16 2 of 8 experts, 8 here, all tokens, against {rival}, 256 x 128"
    monkeypatch.setattr(shapes, "_table", lambda _: {name: {128: Settings()}})
    assert routed_experts.bind(runner, built.config).startswith("for up to 128 tokens")


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"enable_eplb": True}, "load balancing is on"),
        (
            {"use_ep": True, "dp_size": 2, "all2all_backend": "deepep_low_latency"},
            "exchanged by deepep_low_latency",
        ),
    ],
)
def test_what_is_unsupported_is_named(alone, settings, reason):
    from vllm_graft.adapters import routed_experts
    from vllm_graft.kernels.library import Unsupported

    runner = alone.layer.mlp.experts
    for name, value in settings.items():
        setattr(runner.moe_config.moe_parallel_config, name, value)
    with pytest.raises(Unsupported, match=reason):
        routed_experts.bind(runner, alone.config)
