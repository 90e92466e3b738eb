"""Where the prefix cache can match finer than a block, at no further step for a prompt."""

from typing import Any

from vllm_graft.adapters import state_ring
from vllm_graft.adapters.gated_delta_prefill import ENOUGH_HEADS, is_back_end_chosen
from vllm_graft.adapters.graft import Symbol
from vllm_graft.kernels.gated_delta.prefill import CHUNK

# A step smaller than a block ends off the grid of checkpoints. An FP8 cache doubles a block.
_FEWEST_STEP_TOKENS = 4096

_CACHE_CONFIG = Symbol(
    "vllm.config.cache:CacheConfig",
    uses="enable_mamba_shared_prefix_checkpoint enable_prefix_caching kv_offloading_size "
    "mamba_ssm_cache_dtype prefix_match_unit use_replayssm",
    since="0.35.0",
)
_READS = (
    Symbol("vllm.config.parallel:ParallelConfig", uses="decode_context_parallel_size"),
    Symbol("vllm.config.scheduler:SchedulerConfig", uses="long_prefill_token_threshold"),
    Symbol("vllm.config.speculative:SpeculativeConfig", uses="method"),
    Symbol("vllm.config.vllm:VllmConfig", uses="kv_events_config kv_transfer_config"),
)


def match_unit(config: Any) -> int | None:
    is_unset = config.cache_config.prefix_match_unit is None
    return CHUNK if is_unset and _suits(config) else None


def keeps_shared_prefixes(config: Any) -> bool | None:
    cache = config.cache_config
    is_unset = cache.enable_mamba_shared_prefix_checkpoint is None
    return True if is_unset and cache.prefix_match_unit == CHUNK and _suits(config) else None


def _suits(config: Any) -> bool:
    cache, scheduler, drafts = (
        config.cache_config,
        config.scheduler_config,
        config.speculative_config,
    )
    step = scheduler.max_num_batched_tokens
    return bool(
        # Only shared-prefix-inside-block.patch makes this None.
        _CACHE_CONFIG.value.enable_mamba_shared_prefix_checkpoint is None
        and cache.enable_prefix_caching
        and _stores_two_checkpoints(config)
        and min(step, scheduler.long_prefill_token_threshold or step) >= _FEWEST_STEP_TOKENS
        # Other drafters may have a sliding window, with which vLLM refuses a match unit.
        and (drafts is None or drafts.method == "mtp")
        and not _shares_block_hashes(config)
    )


def _stores_two_checkpoints(config: Any) -> bool:
    """Whether our prefill kernel will take every batch."""
    parallel, cache = config.parallel_config, config.cache_config
    heads = config.model_config.hf_text_config.linear_num_value_heads
    return bool(
        heads // parallel.tensor_parallel_size >= ENOUGH_HEADS
        and parallel.decode_context_parallel_size == 1
        and cache.mamba_ssm_cache_dtype == "float32"
        and (not cache.use_replayssm or state_ring.takes(config))
        and not is_back_end_chosen(config)
    )


def _shares_block_hashes(config: Any) -> bool:
    """Routers, stores and other servers must agree with this one on the unit."""
    events = config.kv_events_config
    return bool(
        config.kv_transfer_config is not None
        or config.cache_config.kv_offloading_size is not None
        or (events is not None and events.enable_kv_cache_events)
    )
