"""How vLLM's GPU model runner describes a batch with checkpoints to three cache groups."""

import pytest

GROUPS, DRAFTS = 3, 2


def describe(config, drafts, may_share):
    """A request that decodes, then two prompts. Each group has blocks of its own."""
    import torch
    from vllm.v1.attention.backends.gdn_attn import GDNAttentionBackend, GDNAttentionMetadataBuilder
    from vllm.v1.kv_cache_interface import KVCacheConfig, MambaSpec
    from vllm.v1.worker.gpu.attn_utils import build_attn_metadata
    from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridAttnMetadata
    from vllm.v1.worker.utils import AttentionGroup

    spec, groups = MambaSpec(block_size=256, shapes=(), dtypes=()), []
    tables = torch.arange(1, 1 + 9 * GROUPS, dtype=torch.int32).view(GROUPS, 3, 3)
    for index, table in enumerate(tables):
        builder = GDNAttentionMetadataBuilder(spec, [str(index)], config, torch.device("cpu"))
        builder.supports_update_block_table = may_share  # On a GPU, it always may.
        builder.mamba_aligned_state_indices = table
        builder.checkpoint_builder.checkpoint_alignment = 64
        builder.use_spec_decode, builder.num_spec = bool(drafts), drafts
        groups.append([AttentionGroup(GDNAttentionBackend, [str(index)], spec, index)])
        groups[-1][0].metadata_builders.append(builder)

    starts = torch.tensor([0, 1 + drafts, 70, 130]).cumsum(0, dtype=torch.int32)
    lengths = torch.tensor([10, 70, 130], dtype=torch.int32)
    hybrid = MambaHybridAttnMetadata(
        is_prefilling=torch.tensor([False, True, True]),
        num_accepted_tokens=torch.ones(3, dtype=torch.int32),
        num_decode_draft_tokens_cpu=torch.tensor([drafts, -1, -1]),
        mamba_prefill_checkpoints={i: {1: (64, 40 + i), 2: (128, 50 + i)} for i in range(GROUPS)},
    )
    batches = build_attn_metadata(
        groups,
        num_reqs=3,
        num_tokens=int(starts[-1]),
        query_start_loc_gpu=starts,
        query_start_loc_cpu=starts,
        max_query_len=130,
        seq_lens=lengths,
        max_seq_len=130,
        block_tables=tables,
        slot_mappings=[None] * GROUPS,
        kv_cache_config=KVCacheConfig(64, [], [None] * GROUPS),
        seq_lens_cpu_upper_bound=lengths,
        model_specific_attn_metadata=hybrid,
    )
    return list(batches.values())


@pytest.mark.parametrize("drafts", [0, DRAFTS])
def test_groups_share_a_batch_and_keep_their_own_blocks(tmp_path, drafts):
    import dataclasses

    import torch

    from scripts.harness.standalone import engine_config

    def tensors(batch):
        fields = {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
        fields |= vars(batch.checkpoint)
        return {name: value.tolist() for name, value in fields.items() if torch.is_tensor(value)}

    config = engine_config(tmp_path, False, {}, enable_prefix_caching=True)
    shared, separate = (describe(config, drafts, may_share) for may_share in (True, False))
    assert list(map(tensors, shared)) == list(map(tensors, separate))
    assert [batch.checkpoint.state_indices[-1] for batch in shared] == [50, 51, 52]
    assert all(batch.has_initial_state is shared[0].has_initial_state for batch in shared)
