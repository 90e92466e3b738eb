"""vLLM's DeepEP high-throughput class, built as a layer builds it, on a stand-in for DeepEP."""

import importlib
import sys
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.vllm

MODULE = "vllm.model_executor.layers.fused_moe.deepep_ht_prepare_finalize"
TOKENS, HIDDEN, LOCAL_EXPERTS = 6, 8, 2


@pytest.fixture
def round_trip(monkeypatch):
    """Sends tokens to experts that return them unchanged. Gives the configs that DeepEP got."""
    import torch
    from vllm.model_executor.layers.fused_moe import config, layer, topk_weight_and_reduce

    from tests.proofs import deep_ep_stand_in

    monkeypatch.setenv("VLLM_ALL2ALL_BACKEND", "deepep_high_throughput")
    monkeypatch.setitem(sys.modules, "deep_ep", deep_ep_stand_in)
    monkeypatch.delitem(sys.modules, MODULE, raising=False)
    cls = importlib.import_module(MODULE).DeepEPHTPrepareAndFinalize
    monkeypatch.setattr(layer, cls.__name__, cls, raising=False)

    def run(dp: int, tp: int):
        ep, experts = dp * tp, dp * tp * LOCAL_EXPERTS
        buffer = deep_ep_stand_in.Buffer(ep)
        all2all = SimpleNamespace(
            rank=0, world_size=ep, dp_world_size=dp, get_handle=lambda _: buffer
        )
        group = SimpleNamespace(device_communicator=SimpleNamespace(all2all_manager=all2all))
        monkeypatch.setattr(layer, "get_ep_group", lambda: group)
        parallel = config.FusedMoEParallelConfig(1, dp, ep, 0, 0, 0, use_ep=True)
        moe = config.FusedMoEConfig(experts, 2, HIDDEN, LOCAL_EXPERTS, parallel, torch.float32)
        stage = layer.FusedMoEMethodBase._maybe_make_prepare_finalize(moe)

        x, weights = torch.randn(TOKENS, HIDDEN), torch.rand(TOKENS, 2)
        ids = torch.tensor([[0, 1], [1, experts - 1], [2, 3]] * (TOKENS // 3))
        received, _, _, received_ids, received_weights = stage.prepare(
            x, None, None, weights, ids, experts, None, False, config.FusedMoEQuantConfig()
        )
        output = torch.full_like(x, torch.nan)
        summed = received * received_weights.sum(1, keepdim=True)
        already_summed = topk_weight_and_reduce.TopKWeightAndReduceNoOP()
        stage.finalize(output, summed, received_weights, received_ids, False, already_summed)
        share = (weights * (ids < LOCAL_EXPERTS)).sum(1, keepdim=True)
        torch.testing.assert_close(output, x * share)
        return buffer.passed

    yield run
    del sys.modules[MODULE]


@pytest.mark.parametrize(
    ("dp", "tp"), [(4, 4), (2, 2), (2, 4), (2, 8), (8, 2), (3, 8), (4, 8), (16, 8), (20, 8)]
)
def test_configs_are_those_of_the_whole_group(round_trip, dp, tp):
    assert round_trip(dp, tp) == [("dispatch", dp * tp), ("combine", dp * tp)]


@pytest.mark.parametrize("dp", [2, 8, 16])
def test_without_tensor_parallelism_nothing_changes(round_trip, dp):
    assert round_trip(dp, 1) == [("dispatch", dp), ("combine", dp)]


def test_a_size_that_vllm_does_not_list_is_left_to_deepep(round_trip):
    assert round_trip(24, 2) == [None, None]
