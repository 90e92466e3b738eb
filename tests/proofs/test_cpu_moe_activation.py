"""The CPU MoE's PyTorch path, called as a worker calls it: after the model has been built."""

import pytest

pytestmark = pytest.mark.vllm("0.22.1")

TOKENS, EXPERTS, HIDDEN, WIDTH = 5, 4, 16, 24


def test_forward_needs_no_current_config():
    import torch
    from vllm.model_executor.layers.fused_moe.cpu_fused_moe import CPUFusedMOE
    from vllm.platforms import current_platform

    if not current_platform.is_cpu():
        pytest.skip("needs vLLM's CPU back end: set CUDA_VISIBLE_DEVICES=")
    torch.manual_seed(0)
    layer = torch.nn.Module()
    layer.w13_weight = torch.randn(EXPERTS, 2 * WIDTH, HIDDEN) / HIDDEN**0.5
    layer.w2_weight = torch.randn(EXPERTS, HIDDEN, WIDTH) / WIDTH**0.5
    x, logits = torch.randn(TOKENS, HIDDEN), torch.randn(TOKENS, EXPERTS)

    # Stock stops here, at vLLM's own assertion that a config is set.
    output = CPUFusedMOE(layer)(layer, x, False, EXPERTS, logits, True, global_num_experts=EXPERTS)

    gate, up = torch.einsum("th,ewh->tew", x, layer.w13_weight).chunk(2, -1)
    hidden = torch.nn.functional.silu(gate) * up
    expected = torch.einsum("te,tew,ehw->th", logits.softmax(-1), hidden, layer.w2_weight)
    torch.testing.assert_close(output, expected)
