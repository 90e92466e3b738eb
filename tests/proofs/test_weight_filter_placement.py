"""--enable-ep-weight-filter on a model that cannot place its experts round robin."""

import pytest

from tests.proofs.expert_ranks import EXPERTS, RANKS, loaded_experts, write_checkpoint
from tests.proofs.support import torch

pytestmark = pytest.mark.vllm


def check_rank(folder, monkeypatch, rank: int, placement: str):
    from vllm.model_executor.model_loader import weight_utils

    read = set()
    should_skip = weight_utils.should_skip_weight

    def record(name, local_ids):
        skip = should_skip(name, local_ids)
        if ".experts." in name and not skip:
            read.add(int(name.split(".")[-3]))
        return skip

    monkeypatch.setattr(weight_utils, "should_skip_weight", record)
    weights = write_checkpoint(folder)
    own = torch.arange(EXPERTS).chunk(RANKS)[rank]
    with loaded_experts(
        folder, rank, enable_ep_weight_filter=True, expert_placement_strategy=placement
    ) as layer:
        gate_up, down = layer.w13_weight.cpu(), layer.w2_weight.cpu()
    assert own[down.isnan().flatten(1).any(1)].tolist() == [], "these experts were never loaded"
    assert gate_up.equal(torch.cat([weights["gate"], weights["up"]], 1)[own])
    assert down.equal(weights["down"][own])
    assert read == set(own.tolist())


@pytest.mark.parametrize("rank", range(RANKS))
def test_each_rank_loads_all_its_experts(tmp_path, monkeypatch, rank):
    check_rank(tmp_path, monkeypatch, rank, "round_robin")


def test_linear_placement_is_filtered_as_before(tmp_path, monkeypatch):
    check_rank(tmp_path, monkeypatch, 1, "linear")
