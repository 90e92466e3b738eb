"""vLLM's own warm-up, on its own layer, before and after our MoE kernel is bound to it."""

import pytest

pytestmark = pytest.mark.vllm


@pytest.fixture
def bind(decoder):
    from vllm_graft.adapters import moe

    runner = decoder.layer.mlp.experts
    yield lambda: moe.bind(runner, decoder.config)
    runner.graft_kernel = None


def test_a_router_is_warmed_up_only_while_stock_runs_it(decoder, monkeypatch):
    from vllm.model_executor.warmup.kernel_warmup import _ll_bf16_router_shapes_from_model

    assert _ll_bf16_router_shapes_from_model(decoder.layer) == ((256, 8),)
    # The mark that binding leaves. This proof also runs on stock vLLM, where nothing can bind.
    monkeypatch.setattr(decoder.layer.mlp.experts, "graft_kernel", object(), raising=False)
    assert _ll_bf16_router_shapes_from_model(decoder.layer) == ()


def test_deep_gemm_passes_over_a_shared_expert_only_if_every_batch_is_ours(
    decoder, bind, monkeypatch
):
    from vllm.model_executor.warmup import deep_gemm_warmup, kernel_warmup

    layer, seen = decoder.layer, []
    monkeypatch.setattr(deep_gemm_warmup, "_deep_gemm_linear_data", seen.append)
    bind()
    kernel_warmup.deep_gemm_warmup(layer, 8192)
    assert layer.linear_attn.in_proj_qkvz in seen
    is_fp8 = decoder.config.quant_config is not None
    assert (layer.mlp.shared_expert.down_proj in seen) == (not is_fp8)
