"""A step with prompts and other requests scores as one graph as it does in pieces."""

import pytest

pytestmark = pytest.mark.vllm(">=0.36.0")


@pytest.mark.parametrize(
    ("drafts", "has_tower", "has_ring"), [(0, True, True), (2, False, True), (2, False, False)]
)
def test_a_real_engine_gives_the_same_scores(on_gpu, drafts, has_tower, has_ring):
    from scripts.harness.engine import run_job
    from tests.adapters.mixed_step_job import whole_and_piecewise

    result = run_job(
        whole_and_piecewise,
        "ours" if on_gpu else "stock",
        None,
        drafts=drafts,
        has_tower=has_tower,
        has_ring=has_ring,
        on_gpu=on_gpu,
    )
    print(result)
    cases = result["cases"]
    assert [case["hits"] for case in cases.values()] == [[hit, hit] for hit in (0, 0, 64, 0, 0, 0)]
    assert [len(case["graphs"]) for case in cases.values()] == [1, 2, 1, 0, 1, 0]

    # More padding or other splits may round otherwise. Another prompt differs far more.
    limit = result["another prompt"] / 20
    assert limit > 0
    assert {name: case for name, case in cases.items() if not case["error"] < limit} == {}


def test_a_graph_leaves_the_drafter_its_attention_schedule(tmp_path, monkeypatch):
    """FlashAttention's real builder, with a stand-in for the extension that only a GPU loads."""
    import torch
    from vllm.config import CUDAGraphMode, set_current_vllm_config
    from vllm.v1.attention.backends import flash_attn
    from vllm.v1.kv_cache_interface import AttentionSpec

    from scripts.harness.standalone import engine_config
    from vllm_graft.adapters.whole_graphs import own_schedule

    config = engine_config(tmp_path, False, {}, max_num_seqs=64)
    config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
    spec = AttentionSpec(block_size=16, num_kv_heads=2, head_size=256, dtype=torch.bfloat16)
    monkeypatch.setattr(flash_attn, "get_flash_attn_version", lambda **_: 3)
    with set_current_vllm_config(config):
        builder = flash_attn.FlashAttentionMetadataBuilder(spec, [], config, "cpu")

    def schedule(*values):
        return builder._store_scheduler_metadata(torch.tensor(values, dtype=torch.int32))

    of_vllm = schedule(1, 2)
    with own_schedule(builder, 512):
        assert builder.max_num_splits == 4
        of_the_graph = schedule(3, 4, 5)
    assert (of_vllm.tolist(), of_the_graph.tolist()) == ([1, 2], [3, 4, 5])
    assert schedule(6).data_ptr() == of_vllm.data_ptr()
    assert builder.max_num_splits == 32
