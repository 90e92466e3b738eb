"""The proofs of the overrides that attach our kernels. Each fails on stock vLLM."""

import logging

import pytest

pytestmark = pytest.mark.vllm


class Layer:
    def graft_kernel(self, layer, x, *others):
        return f"ours({x})"


def test_moe_runner_offers_its_calls():
    from vllm.model_executor.layers.fused_moe.layer import MoERunner

    assert hasattr(MoERunner, "graft_kernel")
    assert MoERunner.forward(Layer(), "x", "x") == "ours(x)"


def test_gated_delta_layer_offers_its_calls():
    from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention

    assert hasattr(QwenGatedDeltaNetAttention, "graft_kernel")
    assert QwenGatedDeltaNetAttention.forward_cuda(Layer(), "x") == "ours(x)"


def test_loading_a_model_says_why_stock_code_runs(monkeypatch, caplog):
    import torch
    from vllm.config import ModelConfig
    from vllm.model_executor.model_loader.base_loader import process_weights_after_loading

    def load():
        config = ModelConfig.__new__(ModelConfig)
        process_weights_after_loading(torch.nn.Module(), config, torch.device("cpu"))

    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    monkeypatch.setenv("VLLM_GRAFT_KERNELS", "1")
    with caplog.at_level(logging.INFO, "vllm"):
        load()
        load()
    said = [record.message for record in dict.fromkeys(caplog.records)]
    assert sum("stock code runs for all kernels: " in line for line in said) == 1

    monkeypatch.setenv("VLLM_GRAFT_KERNELS", "require")
    with pytest.raises(RuntimeError, match="require, but stock code would run"):
        load()


def test_attention_and_the_loop_over_layers_are_ours_only_from_0_36_on():
    from vllm.model_executor.models.qwen3_next import Qwen3NextAttention
    from vllm.models.qwen3_5.nvidia.model import Qwen3_5Model

    from tests.conftest import RELEASE
    from vllm_graft.adapters import fused_attention, prompt_norms

    layer, model = map(object.__new__, (Qwen3NextAttention, Qwen3_5Model))
    vars(model)["layers"] = []
    is_ours = RELEASE != "0.35.0"
    assert (fused_attention.covers("", layer), prompt_norms.covers("", model)) == (is_ours, is_ours)
