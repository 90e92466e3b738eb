"""The MoE's Triton helpers on expert ids that lie outside expert_map."""

import importlib

import pytest

from tests.proofs.support import DEVICE, ints, kernel_proof, torch

pytestmark = kernel_proof()

HIDDEN = 128


def moe(module: str):
    return importlib.import_module(f"vllm.model_executor.layers.fused_moe.{module}")


class Routing:
    """Two tokens, each with a slot for `stray_id`. Experts 2 and 3 of 4 are local."""

    def __init__(self, stray_id: int):
        # The memory on both sides of the map names local expert 0.
        self.map = ints([0, 0, -1, -1, 0, 1, 0, 0])[2:6]
        self.ids = ints([[2, stray_id, 0], [stray_id, 3, 2]])
        self.local_ids = ints([[0, -1, -1], [-1, 1, 0]])
        self.routed = self.local_ids >= 0
        self.weights = torch.rand(2, 3)
        self.outputs = torch.randn(2, 3, HIDDEN)
        self.sum = (self.outputs * (self.weights * self.routed)[..., None]).sum(1)


def count(routing):
    assert moe("utils").count_expert_num_tokens(routing.ids, 2, routing.map).tolist() == [2, 1]


def scatter(routing):
    align = 128
    places = torch.full_like(routing.ids, -1)
    moe("deep_gemm_utils").ep_scatter(
        *(torch.randn(2, HIDDEN), torch.ones(2, 1), routing.ids, ints([2, 1]), routing.map),
        expert_start_loc=ints([0, 0]),
        output_tensor=torch.empty(2 * align, HIDDEN),
        output_tensor_scale=torch.empty(2 * align, 1),
        m_indices=ints([-1] * 2 * align),
        output_index=places,
    )
    assert (places // align).tolist() == routing.local_ids.tolist()


def gather(routing):
    places, output = ints(range(6)).view(2, 3), torch.empty(2, HIDDEN)
    moe("deep_gemm_utils").ep_gather(
        routing.outputs.flatten(0, 1), routing.ids, routing.weights, places, routing.map, output
    )
    assert output.allclose(routing.sum, atol=1e-5)


def weighted_sum(routing):
    output = moe("moe_fused_mul_sum").moe_fused_mul_sum(
        routing.outputs, routing.weights, topk_ids=routing.ids, expert_map=routing.map
    )
    assert output.allclose(routing.sum, atol=1e-5)


checks = pytest.mark.parametrize("check", [count, scatter, gather, weighted_sum])


@checks
def test_an_id_past_the_map_is_unrouted(check):
    check(Routing(stray_id=4))


@checks
@pytest.mark.parametrize("stray_id", [-1, -2])
def test_a_negative_id_is_unrouted(check, stray_id):
    check(Routing(stray_id))


@pytest.mark.parametrize("stray_id", [4, -1, -2])
def test_remapping_leaves_a_stray_id_unrouted(stray_id):
    routing = Routing(stray_id)
    local_ids = moe("utils").remap_topk_to_local(routing.ids, routing.map)
    assert local_ids.tolist() == routing.local_ids.tolist()


@pytest.mark.parametrize("stray_id", [4, -2])
def test_the_activation_skips_unrouted_slots(stray_id):
    routing = Routing(stray_id)
    if DEVICE == "cpu":  # The interpreter cannot run the branch that computes a slot.
        routing.ids[routing.routed] = 0
        routing.routed[:] = False
    output = torch.full((6, HIDDEN // 2), torch.nan)
    moe("utils").swiglu_limit_func(
        output, routing.outputs.flatten(0, 1), 7.0, routing.ids, routing.map
    )
    assert output.isfinite().all(1).tolist() == routing.routed.flatten().tolist()


@pytest.mark.parametrize("stray_id", [4, -1, -2])
def test_expanded_input_leaves_a_stray_id_unrouted(stray_id):
    routing = Routing(stray_id)
    _, local_ids, _ = moe("deep_gemm_utils").prepare_expanded_deepgemm_input(
        routing.ids.view(6, 1), torch.ones(6, 1), ints([2, 1]), routing.map, alignment=128
    )
    assert local_ids.tolist() == routing.local_ids.flatten().tolist()


@pytest.mark.parametrize("stray_id", [4, -1, -2])
@pytest.mark.parametrize("round_routes", [False, True], ids=["in one tile", "slot by slot"])
def test_the_normalised_sum_leaves_a_stray_id_out(round_routes, stray_id):
    routing, eps = Routing(stray_id), 1e-6
    output = moe("post_expert_norm").fused_post_expert_finalize(
        *(routing.outputs, None, routing.weights, eps, 0.0, False, torch.empty(2, HIDDEN)),
        topk_ids=routing.ids,
        expert_map=routing.map,
        round_routes=round_routes,
    )
    normalised = torch.nn.functional.rms_norm(routing.outputs, [HIDDEN], eps=eps)
    expected = (normalised * (routing.weights * routing.routed)[..., None]).sum(1)
    assert output.allclose(expected, atol=1e-5)
