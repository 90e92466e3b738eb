import pytest

pytestmark = pytest.mark.vllm


def moe_block(experts, graft_kernel):
    import torch
    from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear

    block, gate = torch.nn.Module(), GateLinear.__new__(GateLinear)
    torch.nn.Module.__init__(gate)  # Its own needs a process group.
    gate.weight = torch.empty(experts, 256, dtype=torch.bfloat16)
    block.gate, block.graft_kernel = gate, graft_kernel
    return block


def test_only_routers_that_stock_runs_are_warmed_up():
    import torch
    from vllm.model_executor.warmup.kernel_warmup import _ll_bf16_router_shapes_from_model

    model = torch.nn.Sequential(moe_block(8, graft_kernel=None), moe_block(16, graft_kernel=print))
    assert _ll_bf16_router_shapes_from_model(model) == ((256, 8),)
