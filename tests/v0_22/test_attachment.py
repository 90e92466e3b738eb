"""The proofs of the overrides that attach our kernels to 0.22.1. Each fails on stock vLLM."""

from types import SimpleNamespace

import pytest

from tests.adapters.test_attachment import Layer

pytestmark = pytest.mark.vllm("0.22.1")


def test_moe_layer_and_its_operator_offer_their_calls():
    from vllm.model_executor.layers.fused_moe.layer import FusedMoE, MoERunner

    assert hasattr(FusedMoE, "graft_kernel")
    assert FusedMoE.forward(Layer(), "x", "x") == "ours(x)"
    assert MoERunner._forward_impl(Layer(), "layer", "x", "x", "x") == "ours(layer)"


def test_only_small_full_decode_graphs_are_captured_uncompiled():
    import torch
    from vllm.config import CUDAGraphMode
    from vllm.forward_context import BatchDescriptor
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    def passes(mode, tokens, uniform=True, chained=True):
        """Whether the warm-up, and then the capture, ran uncompiled."""
        backbone, seen = torch.nn.Module(), []
        backbone.do_not_compile, backbone.graft_chained = False, chained
        runner = SimpleNamespace(
            compilation_config=SimpleNamespace(cudagraph_num_of_warmups=1),
            get_model=lambda: torch.nn.Sequential(backbone),
            _dummy_run=lambda *_, **__: seen.append(backbone.do_not_compile),
        )
        batch = BatchDescriptor(tokens, uniform=uniform)
        GPUModelRunner._warmup_and_capture(runner, batch, cudagraph_runtime_mode=mode)
        assert not backbone.do_not_compile
        return seen

    full, compiled = CUDAGraphMode.FULL, [False, False]
    assert passes(full, 1) == passes(full, 128) == [True, True]
    assert passes(full, 136) == passes(CUDAGraphMode.PIECEWISE, 1) == compiled
    assert passes(full, 1, uniform=False) == passes(full, 1, chained=False) == compiled
