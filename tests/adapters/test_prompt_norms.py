"""vLLM's real model, with each norm doing the work on either side of it."""

import pytest

pytestmark = pytest.mark.vllm(">=0.36.0")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Four layers with the back ends of an H100. torch stands in for DeepGEMM and for attention."""
    import torch
    from vllm.model_executor.kernels import linear as kernels
    from vllm.model_executor.layers.quantization import fp8
    from vllm.models.qwen3_5.nvidia import model as module
    from vllm.utils.torch_utils import set_default_torch_dtype

    from scripts.harness import geometry, host
    from tests.adapters.layers import _hopper_back_ends, building

    if host.device() != "cpu":
        pytest.skip("with a GPU, the whole model runs on it")
    with building(tmp_path_factory.mktemp("model"), True, module) as config:
        config.model_config.hf_text_config.vocab_size = 64
        with set_default_torch_dtype(torch.bfloat16), _hopper_back_ends():
            model = module.Qwen3_5Model(vllm_config=config, prefix="language_model.model")
        geometry.refill(model)
        for layer in model.modules():
            if isinstance(getattr(layer, "quant_method", None), fp8.Fp8LinearMethod):
                layer.quant_method.fp8_linear = back_end(kernels)
        attention = model.layers[3].self_attn
        attention._project_qkv_gate = lambda qkv, _: (qkv[:, : attention.q_size], None, None, None)
        attention.attn.forward = lambda q, k, v: q.contiguous()
        for layer in model.modules():
            if isinstance(layer, module.Qwen3_5RMSNorm):
                layer.use_flashinfer = False
        yield model, config


def back_end(kernels):
    from types import SimpleNamespace

    import torch

    from vllm_graft.kernels.matrix import Matrix
    from vllm_graft.kernels.norm.reference import dequantize, quantize_reference

    def product(values, weights, scales, weight_scales):
        return (
            dequantize(values, scales) @ Matrix(weights, weight_scales).dequantize().T
        ).bfloat16()

    def quantize_and_multiply(A, B, As, Bs):
        dynamic.calls += 1
        values, scales = quantize_reference(A)
        return product(values, B, scales, Bs)

    dynamic = object.__new__(kernels.FlashInferFp8DeepGemmDynamicBlockLinearKernel)
    dynamic.config, dynamic.calls = SimpleNamespace(out_dtype=torch.bfloat16), 0
    dynamic.apply_block_scaled_mm = quantize_and_multiply
    dynamic.fallback = object.__new__(kernels.DeepGemmFp8BlockLinearKernel)
    dynamic.fallback.apply_block_scaled_mm, dynamic.fallback.use_deep_gemm_e8m0 = product, False
    return dynamic


@pytest.fixture
def step(built, unbound, monkeypatch):
    """Binds the model and runs it. Returns the real rows' output, and the kernels launched."""
    import torch
    from vllm.forward_context import set_forward_context

    from scripts.harness import inputs
    from scripts.harness.cases import decode_metadata
    from vllm_graft.adapters import binding, gated_delta
    from vllm_graft.kernels import library

    (model, config), names, loaded = built, [], library.load()

    class Counting:
        def __getattr__(self, name):
            names.append(name.removeprefix("graft_"))
            return getattr(loaded, name)

    def run(tokens, is_apart=False):
        vars(model).pop("graft_kernel", None)
        with monkeypatch.context() as patch:
            if is_apart:
                patch.setattr(binding.prompt_norms, "covers", lambda *_: False)
            binding.bind_model(model, config)
        names.clear()
        torch.manual_seed(0)
        slots, metadata = (9 - torch.arange(tokens, dtype=torch.int32)).clamp(min=0), {}
        for mixer in (layer.linear_attn for layer in model.layers[:3]):
            cache = inputs.gated_delta_cache(gated_delta.weights_of(mixer), 10)
            mixer.kv_cache, metadata[mixer.prefix] = (
                (cache.conv, cache.state),
                decode_metadata(slots),
            )
        with set_forward_context(metadata, config, is_padding=slots == 0):
            return model(torch.arange(tokens) % 64, torch.arange(tokens))[:9], list(names)

    monkeypatch.setenv("VLLM_GRAFT_KERNELS", "require")
    monkeypatch.setattr(library, "_loaded", Counting())
    return run


def quantisations_by_stock(model):
    from vllm_graft.adapters.prompt_norms import _first_projection

    back_ends = [_first_projection(layer).quant_method.fp8_linear for layer in model.layers]
    counts = [each.calls for each in back_ends]
    for each in back_ends:
        each.calls = 0
    return counts


@pytest.mark.parametrize(
    ("tokens", "launched"),
    [(40, {"quantizing_norm": 4}), (130, {"grouped_enter": 4, "grouped_leave": 4, "norm": 0})],
)
def test_each_layer_gives_what_separate_launches_give(built, step, tokens, launched, monkeypatch):
    """Each starts from our state, since roundings that fall otherwise grow from layer to layer."""
    import torch
    from vllm._graft.kernels import settled_outcomes
    from vllm.forward_context import set_forward_context

    from tests.kernels.checks import assert_rows_close
    from vllm_graft.adapters import prompt_norms

    (model, config), states, products, experts = built, [], [], prompt_norms._experts

    def record_state(layer, x, residual):
        states.append((x.clone(), residual.clone()))
        return experts(layer, x, residual)

    monkeypatch.setattr(prompt_norms, "_experts", record_state)
    projections = [prompt_norms._first_projection(layer) for layer in model.layers]
    hooks = [p.register_forward_hook(lambda _, x, y: products.append(y[0])) for p in projections]
    out_proj, mixed = model.layers[0].linear_attn.out_proj, []
    hooks.append(out_proj.register_forward_pre_hook(lambda _, x: mixed.append(x[0])))
    quantisations_by_stock(model)
    out, names = step(tokens)
    for hook in hooks:
        hook.remove()
    assert quantisations_by_stock(model) == [0, 0, 0, 0]
    assert names.count("quantize") == 5  # The first layer's input, and each mixer's output.
    assert {name: names.count(name) for name in launched} == launched
    running = {o["kernel"]: o["detail"] for o in settled_outcomes() if o["in_use"]}
    assert running["the quantising norm"] == "in 4 layers, for over 32 tokens"

    # Stock's norm would run in Triton's interpreter, which does not round as a GPU does.
    monkeypatch.setattr("vllm_graft.adapters.norm.MAX_TOKENS", tokens)
    step(1, is_apart=True)  # Binding again gives the projections back to stock.
    assert_rows_close(states[0][0][:9], out_proj(mixed[0])[0][:9].double(), roundings=2**4)
    norms = [*(layer.input_layernorm for layer in model.layers[1:]), model.norm]
    for index, (layer, norm) in enumerate(zip(model.layers, norms, strict=True)):
        x, residual = layer.post_attention_layernorm(*states[index])
        with set_forward_context(None, config, is_padding=torch.arange(tokens) >= 9):
            normed, residual = norm(layer.mlp(x), residual)
        if norm is model.norm:
            assert_rows_close(out, normed[:9].double(), roundings=2)
        else:
            assert_rows_close(states[index + 1][1][:9], residual[:9].double(), roundings=2)
            product, _ = projections[index + 1](normed)  # FP8 has four bits fewer than BF16.
            assert_rows_close(products[index + 1][:9], product[:9].double(), roundings=2**4)


def test_small_batches_and_read_layers_keep_stocks_loop(built, step, monkeypatch):
    assert "quantizing_norm" not in step(2)[1]
    monkeypatch.setattr(built[0], "aux_hidden_state_layers", (99,))
    assert "quantizing_norm" not in step(33)[1]


def test_rounded_scales_stay_with_stock(built, step, monkeypatch):
    model, _ = built
    deep_gemm = model.layers[3].self_attn.qkv_proj.quant_method.fp8_linear.fallback
    monkeypatch.setattr(deep_gemm, "use_deep_gemm_e8m0", True)
    quantisations_by_stock(model)
    step(33)
    assert quantisations_by_stock(model) == [0, 0, 0, 1]


def test_a_shard_keeps_stocks_loop(built, step, monkeypatch):
    from vllm_graft.adapters import prompt_norms

    model, _ = built
    step(1)
    assert prompt_norms.covers("", model)
    monkeypatch.setattr(model.layers[0].mlp.experts.moe_config.moe_parallel_config, "tp_size", 2)
    assert not prompt_norms.covers("", model)


@pytest.mark.gpu
def test_a_whole_model_is_no_further_from_transformers_than_stock(capfd):
    """Prompts of up to 3,500 tokens join requests that decode, in graphs and outside them."""
    from scripts.harness.accuracy import measure_accuracy

    errors = measure_accuracy(is_fp8=True, mixed=True)["logprob_error"]
    assert "the quantising norm runs in" in "".join(capfd.readouterr())
    print(errors)
    assert errors["ours"] <= errors["stock"]
