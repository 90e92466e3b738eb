"""vLLM's real decoder layers give the same bits from fewer launches."""

import pytest

from tests.adapters.test_layers import bind, launched  # noqa: F401

pytestmark = pytest.mark.vllm(">0.22.1")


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


def decode_one_token(layer, config):
    import torch
    from vllm.forward_context import set_forward_context

    from scripts.harness import inputs
    from scripts.harness.cases import decode_metadata
    from vllm_graft.adapters import gated_delta

    torch.manual_seed(0)
    attention, slots = layer.linear_attn, torch.tensor([1], dtype=torch.int32)
    cache = inputs.gated_delta_cache(gated_delta.weights_of(attention), 2)
    attention.kv_cache = (cache.conv, cache.state)
    with set_forward_context({attention.prefix: decode_metadata(slots)}, config):
        return torch.cat(layer(*inputs.activations(slots.device, 2, 1, 256), positions=None))


def test_a_gated_delta_layer_saves_three_launches(decoder, bind, launches, monkeypatch):  # noqa: F811
    apart = decode_one_token(bind(), decoder.config)
    before = len(launches)
    assert {"norm", "moe_route"} < set(launches)
    launches.clear()

    monkeypatch.setenv("VLLM_GRAFT_TRIALS", "folded-stages")
    assert decode_one_token(bind(), decoder.config).equal(apart)
    assert len(launches) == before - 3
    assert "the folded norm in 1 layer" in launched()


def test_attention_norms_a_small_batch_and_a_lost_norm_is_an_error(
    decoder,
    bind,  # noqa: F811
    launches,
    monkeypatch,
):
    import torch
    from vllm.utils.torch_utils import set_default_torch_dtype

    from scripts.harness import geometry, inputs
    from tests.adapters.layers import _hopper_back_ends

    with set_default_torch_dtype(torch.bfloat16), _hopper_back_ends():
        layer = type(decoder.layer)(decoder.config, "full_attention", "model.layers.3")
    geometry.refill(layer)
    monkeypatch.setattr(decoder, "layer", torch.nn.ModuleList([decoder.layer, layer]))
    monkeypatch.setenv("VLLM_GRAFT_TRIALS", "folded-stages")
    bind()

    def stop_at_the_projection(*_):
        raise StopIteration

    monkeypatch.setattr("vllm_graft.kernels.linear.launcher.launch", record_in(launches))
    layer.self_attn.qkv_proj.register_forward_hook(stop_at_the_projection)
    x, residual = inputs.activations(torch.device("cpu"), 2, 5, 256)
    for tokens in (4, 5):
        with pytest.raises(StopIteration):
            layer(x[:tokens], residual[:tokens], positions=None)
    assert launches == ["normed_linear", "norm", "linear"]

    layer.input_layernorm(x[:1], residual[:1])
    with pytest.raises(RuntimeError, match="ran without the norm that was folded into it"):
        layer.input_layernorm(x[:1], residual[:1])


def record_in(names):
    """The emulator would take long over the many rows of this projection."""
    return lambda kernel, *_: names.append(kernel)
