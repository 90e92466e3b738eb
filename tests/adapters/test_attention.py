"""FlashAttention's real builder, with a stand-in for the extension that only a GPU loads."""

import pytest

pytestmark = pytest.mark.vllm


def test_only_decode_graphs_fix_the_number_of_splits(tmp_path, monkeypatch):
    import torch
    from vllm.config import CUDAGraphMode, set_current_vllm_config
    from vllm.v1.attention.backends import flash_attn
    from vllm.v1.kv_cache_interface import AttentionSpec
    from vllm.v1.worker.gpu import attn_utils  # noqa: F401  It attaches the adapter.

    from scripts.harness.standalone import engine_config

    config = engine_config(tmp_path, False, {}, max_num_seqs=64)
    graphs = config.compilation_config
    graphs.max_cudagraph_capture_size, graphs.max_decode_cudagraph_capture_requests = 8192, 64
    spec = AttentionSpec(block_size=16, num_kv_heads=2, head_size=256, dtype=torch.bfloat16)
    monkeypatch.setattr(flash_attn, "get_flash_attn_version", lambda **_: 3)

    def fixed_up_to(mode):
        graphs.cudagraph_mode = mode
        with set_current_vllm_config(config):
            builder = flash_attn.FlashAttentionMetadataBuilder(spec, [], config, "cpu")
        return builder.max_cudagraph_size

    assert fixed_up_to(CUDAGraphMode.FULL_AND_PIECEWISE) == 8192  # There is no Hopper.
    with pytest.MonkeyPatch.context() as hopper:
        if hasattr(flash_attn.FlashAttentionMetadataBuilder.__init__, "graft_wrappers"):
            hopper.setattr("vllm_graft.adapters.binding.check_machine", lambda: None)
        assert fixed_up_to(CUDAGraphMode.FULL_AND_PIECEWISE) == 512
        assert fixed_up_to(CUDAGraphMode.FULL) == 8192
