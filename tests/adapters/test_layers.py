"""The adapters on vLLM's real layers, with the kernels emulated."""

import operator
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.vllm


@pytest.fixture
def bind(decoder, monkeypatch):
    from vllm_graft.adapters import binding

    monkeypatch.setattr(binding, "check_machine", lambda: None)
    monkeypatch.setattr(binding, "_matched", set())
    monkeypatch.setattr("vllm._graft.kernels._outcomes", [])
    monkeypatch.setattr("vllm._graft.kernels._claims", [])
    monkeypatch.setenv("VLLM_GRAFT_KERNELS", "require")

    def bind_layer():
        import torch

        binding.bind_model(torch.nn.ModuleList([decoder.layer]), decoder.config)
        return decoder.layer

    return bind_layer


def test_a_decoder_layer_matches_the_references(decoder, bind):
    import torch
    from vllm.config import CUDAGraphMode
    from vllm.forward_context import set_forward_context

    from scripts.harness import inputs
    from scripts.harness.cases import decode_metadata
    from tests.kernels.checks import assert_rows_close
    from vllm_graft.adapters import gated_delta, gated_delta_prefill, moe

    layer, cpu = bind(), torch.device("cpu")
    attention = layer.linear_attn
    cache = inputs.gated_delta_cache(gated_delta.weights_of(attention), 3)
    attention.kv_cache = (cache.conv, cache.state)
    x, residual = inputs.activations(cpu, 2, 3, 256)
    slots = torch.tensor([2, 1, 0], dtype=torch.int32)
    expected = reference_layer(layer, x, residual, cache, slots, moe)

    assert launched() == set()
    metadata = {attention.prefix: decode_metadata(slots)}
    with set_forward_context(metadata, decoder.config, is_padding=slots == 0):
        out, _ = layer(x, residual, positions=None)
    assert_rows_close(out[:2], expected[:2], roundings=8)  # One after each of its kernels.
    assert not out[2].any()
    assert launched() == {
        "the MoE kernel in 1 layer",
        "the gated-delta kernel in 1 layer",
        "the linear kernel in 2 layers",
        "the norm kernel in 2 layers",
    }

    piecewise = CUDAGraphMode.PIECEWISE
    with set_forward_context(metadata, decoder.config, cudagraph_runtime_mode=piecewise):
        assert gated_delta.decode(attention, x) is None
    metadata[attention.prefix].num_prefills = 1
    with set_forward_context(metadata, decoder.config):
        assert gated_delta.decode(attention, x) is None
    assert gated_delta_prefill.takes_every_batch(attention)


def launched():
    from vllm._graft.kernels import settled_outcomes

    running = (outcome for outcome in settled_outcomes() if outcome["in_use"])
    return {f"{outcome['kernel']} {outcome['detail'].partition(',')[0]}" for outcome in running}


def test_an_adapter_that_matches_no_layer_is_reported(decoder, bind, monkeypatch):
    runner = decoder.layer.mlp.experts
    monkeypatch.setattr(runner, "__class__", type("MoERunner", (type(runner),), {}))
    with pytest.raises(RuntimeError, match="the MoE kernel: its adapter matches no layer"):
        bind()


def test_a_drafter_need_not_have_every_kind_of_layer(decoder, bind):
    import torch
    from vllm._graft.kernels import settled_outcomes

    from vllm_graft.adapters import binding

    bind()
    binding.bind_model(torch.nn.Linear(1, 1), decoder.config)
    assert all(outcome["ready"] for outcome in settled_outcomes())


def test_a_declared_symbol_that_is_gone_is_named(bind, monkeypatch):
    monkeypatch.delattr(
        "vllm.model_executor.layers.fused_moe.router.base_router.get_moe_padding_mask"
    )
    with pytest.raises(RuntimeError, match=r"MoE kernel: this vLLM has no \S+get_moe_padding_mask"):
        bind()


def reference_layer(layer, x, residual, cache, slots, moe):
    from vllm_graft.adapters import gated_delta
    from vllm_graft.adapters.linear import matrix_of
    from vllm_graft.kernels.gated_delta.layer import Cache, Requests
    from vllm_graft.kernels.gated_delta.reference import gated_delta_reference
    from vllm_graft.kernels.linear.reference import linear_reference
    from vllm_graft.kernels.moe.reference import moe_reference
    from vllm_graft.kernels.norm.reference import add_norm_reference

    attention = layer.linear_attn
    x, residual = add_norm_reference(x, residual, layer.input_layernorm.weight, 1e-6)
    x = gated_delta_reference(
        linear_reference(x, matrix_of(attention.in_proj_qkvz)),
        linear_reference(x, matrix_of(attention.in_proj_ba)),
        gated_delta.weights_of(attention),
        Cache(cache.conv.clone(), cache.state.clone()),
        Requests(slots[:, None]),
    )
    x = linear_reference(x, matrix_of(attention.out_proj))
    x, _ = add_norm_reference(x, residual, layer.post_attention_layernorm.weight, 1e-6)
    return moe_reference(x, moe.weights_of(layer.mlp.experts))


def test_the_moe_block_takes_a_large_batch_in_fp8(decoder, bind):
    import torch
    from vllm.forward_context import set_forward_context

    from scripts.harness import inputs
    from tests.kernels.test_grouped_moe import assert_right
    from vllm_graft.adapters import moe

    block, x = bind().mlp, inputs.activations(torch.device("cpu"), 129, 256)
    weights = moe.weights_of(block.experts)
    with set_forward_context({}, decoder.config, is_padding=torch.arange(129) >= 100):
        if weights.up.is_fp8:
            out = block(x)
            assert_right(out[:100], x[:100], weights)
            assert not out[100:].any()
        else:
            assert block.experts.graft_kernel(block.experts, x, x) is None


def test_large_batches_go_to_stock_code(bind):
    import torch

    layer = bind()
    x = torch.zeros(129, 256, dtype=torch.bfloat16)
    projection = layer.linear_attn.in_proj_qkvz
    assert projection.quant_method.graft_kernel(projection.quant_method, projection, x) is None
    assert layer.input_layernorm.graft_kernel(layer.input_layernorm, x, x) is None


@pytest.mark.parametrize(
    ("setting", "value", "reason"),
    [
        ("config.lora_config", object(), "all kernels: LoRA is on"),
        ("config.compilation_config.mode", 3, "all kernels: torch.compile is on"),
        ("config.offload_config.uva.cpu_offload_gb", 4, "all kernels: weights are offloaded"),
        ("config.model_config.hf_text_config", SimpleNamespace(model_type="llama"), "llama"),
        ("config.kernel_config.moe_backend", "triton", "MoE kernel: a MoE back end was chosen"),
        ("config.kernel_config.linear_backend", "cutlass", "a linear back end was chosen"),
        ("layer.mlp.experts.moe_config.moe_parallel_config.enable_eplb", True, "load balancing"),
        ("layer.mlp.experts.moe_config.moe_parallel_config.dp_size", 2, "exchanged|no kernel"),
        ("layer.mlp.experts.router.renormalize", False, "not a renormalised softmax"),
        ("layer.linear_attn.cache_config.mamba_ssm_cache_dtype", "float16", "FP32 recurrent state"),
        ("layer.linear_attn.head_k_dim", 64, "gated-delta kernel: the heads are not 128 wide"),
    ],
)
def test_what_is_unsupported_is_named(decoder, bind, monkeypatch, setting, value, reason):
    owner, _, name = setting.rpartition(".")
    monkeypatch.setattr(operator.attrgetter(owner)(decoder), name, value)
    with pytest.raises(RuntimeError, match=reason):
        bind()


def test_the_head_takes_only_as_many_tokens_as_one_pass_holds(decoder):
    import torch
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    from scripts.harness import inputs
    from tests.kernels.checks import assert_rows_close
    from vllm_graft.adapters import linear

    head = ParallelLMHead(128, 256, params_dtype=torch.bfloat16)
    head.weight.data = inputs.activations(torch.device("cpu"), 128, 256)
    x = inputs.activations(torch.device("cpu"), 9, 256)
    assert linear.covers("lm_head", head)
    linear.bind(head, decoder.config)
    assert linear.takes(head, x[:8])
    assert not linear.takes(head, x)
    assert_rows_close(head.quant_method.apply(head, x[:8]), x[:8].double() @ head.weight.double().T)


def test_flashinfer_keeps_the_bf16_batches_that_the_table_leaves_it(decoder, bind, monkeypatch):
    import torch
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.layers.fused_moe.oracle import unquantized as oracle

    from scripts.harness import inputs
    from vllm_graft.adapters import moe
    from vllm_graft.kernels.moe import takeover

    runner = bind().mlp.experts
    experts, x = runner.routed_experts, inputs.activations(torch.device("cpu"), 4, 256)
    if moe.weights_of(runner).up.is_fp8:
        pytest.skip("the rule is for BF16 experts")
    if not hasattr(oracle.UnquantizedMoeBackend, "FLASHINFER_CUTEDSL"):
        pytest.skip("this vLLM has no such back end")
    with set_forward_context({}, decoder.config):
        expected = runner(x, x)

    backend = oracle.UnquantizedMoeBackend.FLASHINFER_CUTEDSL
    packed, _ = oracle.convert_to_unquantized_kernel_format(
        backend, runner.moe_config, experts.w13_weight.data, experts.w2_weight.data
    )
    monkeypatch.setattr(experts.quant_method, "unquantized_backend", backend)
    monkeypatch.setattr(experts.w13_weight, "data", packed)
    with pytest.raises(RuntimeError, match=r"FlashInfer keeps .* 2 of 8 experts, 256 x 128"):
        bind()

    table = {"2 of 8 experts, 256 x 128": [[1, 1], [3, 4]]}
    monkeypatch.setattr(takeover, "_table", lambda _: table)
    assert moe.bind(runner, decoder.config).startswith("for 1, 3 to 4 tokens; FlashInfer keeps")
    with set_forward_context({}, decoder.config):
        assert runner.graft_kernel(runner, x[:2], x[:2]) is None
        assert torch.equal(runner.graft_kernel(runner, x, x), expected)
