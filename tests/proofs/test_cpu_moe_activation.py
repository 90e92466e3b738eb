"""The CPU MoE's PyTorch path, called as a worker calls it: after the model has been built."""

import pytest

from tests.proofs.support import cpu_only, torch

pytestmark = [pytest.mark.vllm, cpu_only]

TOKENS, EXPERTS, HIDDEN, WIDTH = 5, 4, 16, 24


def test_forward_needs_no_current_config():
    from vllm.model_executor.layers.fused_moe.cpu_fused_moe import CPUFusedMOE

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
