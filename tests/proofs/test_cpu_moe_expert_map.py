"""The CPU's MoE on each expert-parallel rank in turn."""

import pytest

from tests.proofs.expert_ranks import EXPERTS, HIDDEN, RANKS, loaded_experts, write_checkpoint
from tests.proofs.support import cpu_only, torch

pytestmark = [pytest.mark.vllm, cpu_only]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, write_checkpoint(folder)


def rank_output(folder, rank, x, weights, ids, *, weight_on_input=False):
    with loaded_experts(folder, rank) as layer:
        x, weights, method = x.clone(), weights.clone(), layer.quant_method  # It may change them.
        method.process_weights_after_loading(layer)
        layer.apply_router_weight_on_input = weight_on_input
        if method.is_monolithic:  # It routes for itself.
            layer.custom_routing_function = lambda **_: (weights, ids)
            return method.apply_monolithic(layer, x, torch.empty(len(x), EXPERTS))
        return method.apply(layer, x, weights, ids, None, None)


def expected_output(experts, x, weights, ids):
    gate, up, down = (experts[name][ids].float() for name in ("gate", "up", "down"))
    column = x.float()[:, None, :, None]
    outputs = down @ (torch.nn.functional.silu(gate @ column) * (up @ column))
    return (outputs[..., 0] * weights[..., None]).sum(1)


def batch(ids):
    torch.manual_seed(0)
    ids = torch.tensor(ids, dtype=torch.int32)
    return torch.randn(len(ids), HIDDEN).bfloat16(), torch.rand(ids.shape), ids


def assert_within_rounding(output, expected):
    assert (output - expected).norm() / expected.norm() < 0.01


def test_another_ranks_experts_add_nothing(checkpoint):
    # Rank 0's ids, which stay inside rank 1's weights: with larger ones stock vLLM crashes.
    output = rank_output(checkpoint[0], 1, *batch([[0, 1], [3, 2]]))
    assert output.eq(0).all()


def test_the_ranks_add_up_to_the_whole_layer(checkpoint):
    folder, experts = checkpoint
    inputs = batch([[0, 1], [7, 4], [3, 4], [5, 0], [6, 2]])
    total = sum(rank_output(folder, rank, *inputs).float() for rank in range(RANKS))
    assert_within_rounding(total, expected_output(experts, *inputs))


def test_ids_outside_the_map_add_nothing(checkpoint):
    assert rank_output(checkpoint[0], 1, *batch([[-1, -1], [EXPERTS, -1]])).eq(0).all()


def test_weights_applied_to_the_input(checkpoint):
    folder, experts = checkpoint
    x, weights, ids = batch([[0], [7], [4]])
    total = sum(
        rank_output(folder, rank, x, weights, ids, weight_on_input=True).float()
        for rank in range(RANKS)
    )
    assert_within_rounding(total, expected_output(experts, x * weights, weights**0, ids))
