"""What vLLM's real layers need in a process that has no engine."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs

from scripts.harness import geometry


def engine_config(folder: Path, is_fp8: bool, sizes: dict[str, int], **options: Any) -> Any:
    """For a four-layer model, with these sizes in place of the real ones."""
    return EngineArgs(
        str(geometry.write_config(folder, is_fp8, layers=4, **sizes)),
        skip_tokenizer_init=True,
        language_model_only=True,
        max_model_len=256,
        **{"enforce_eager": True} | options,
    ).create_engine_config()


@contextlib.contextmanager
def one_rank(config: Any, folder: Path) -> Iterator[None]:
    with set_current_vllm_config(config):
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        try:
            distributed.initialize_model_parallel()
            yield
        finally:
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()


class Row(NamedTuple):
    """A request's part of a batch. One that verifies drafts says how many tokens were accepted."""

    blocks: Sequence[int]
    tokens: int
    computed: int = 0
    accepted: int = 0


def gated_delta_batch(
    config: Any,
    device: torch.device,
    rows: Sequence[Row],
    block_size: int = 0,
    drafts: int = 0,
    checkpoints: dict[int, tuple[int, ...]] | None = None,
) -> Any:
    """What vLLM's own builder makes of these rows. A block size turns prefix caching on."""
    from vllm.v1.attention.backend import CommonAttentionMetadata
    from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadataBuilder
    from vllm.v1.kv_cache_interface import MambaSpec

    config = copy.copy(config)
    config.cache_config = cache = copy.copy(config.cache_config)
    cache.enable_prefix_caching = bool(block_size)
    cache.hash_block_size = cache.cache_hit_alignment_tokens = block_size
    cache.mamba_cache_mode = "align" if block_size else "none"
    # A release reads these from the spec or from its builder.
    fields = {
        "num_speculative_blocks": drafts,
        "num_prefill_checkpoint_blocks": 1,
        "prefill_checkpoint_alignment": 64,
    }
    known = {name: value for name, value in fields.items() if hasattr(MambaSpec, name)}
    spec = MambaSpec(block_size=block_size or 256, shapes=(), dtypes=(), **known)
    builder = GDNAttentionMetadataBuilder(spec, ["layer"], config, device)
    if block_size:
        builder.checkpoint_builder.checkpoint_alignment = 64
    builder.use_full_cuda_graph = False  # Its buffers have no room for these drafts.
    builder.use_spec_decode = bool(drafts)
    builder.num_spec = builder.num_speculative_blocks = drafts

    def column(values: Any) -> torch.Tensor:
        return torch.tensor(list(values), dtype=torch.int32)

    starts = column([0, *(row.tokens for row in rows)]).cumsum(0, dtype=torch.int32)
    lengths = column(row.computed + row.tokens for row in rows)
    common = CommonAttentionMetadata(
        query_start_loc=starts.to(device),
        query_start_loc_cpu=starts,
        seq_lens=lengths.to(device),
        seq_lens_cpu_upper_bound=lengths,
        num_reqs=len(rows),
        num_actual_tokens=int(starts[-1]),
        max_query_len=max(row.tokens for row in rows),
        max_seq_len=int(lengths.max()),
        block_table_tensor=column(row.blocks for row in rows).to(device),
        slot_mapping=None,
        is_prefilling=torch.tensor([not row.computed for row in rows]),
    )
    # Where a release's scheduler chooses them, and not its builder.
    if block_size and hasattr(common, "mamba_prefill_checkpoints"):
        common.mamba_prefill_checkpoints = checkpoints or {
            index: (whole * block_size, row.blocks[whole - 1])
            for index, row in enumerate(rows)
            if not row.computed and (whole := (row.tokens - 1) // block_size)
        }
    accepted = column(max(row.accepted, 1) for row in rows).to(device)
    drafted = column(row.tokens - 1 if row.accepted else -1 for row in rows)
    return builder.build(0, common, accepted, drafted)
