"""When a step of vLLM's model runner launches exactly what the step before it did.

Positions, lengths and sampled tokens advance on the GPU. Of the host's values only the bound on
sequence lengths moves. Under a full graph, the attention back ends named here do not depend on it.
"""

from typing import Any

from vllm_graft.kernels.library import require

MAX_TOKENS = 16  # Larger steps take the GPU longer than they take the host.

# The fields of a scheduler's output that make the runner change its tables when they are set.
_CHANGES = (
    "scheduled_new_reqs",
    "finished_req_ids",
    "preempted_req_ids",
    "scheduled_encoder_inputs",
    "free_encoder_mm_hashes",
    "encoder_input_updates",
    "new_block_ids_to_zero",
    "kv_cache_block_copies",
)
_BACKENDS = {"FLASH_ATTN", "GDN_ATTN"}
_STOCK_PROCESSORS = {"LogitBiasState", "PenaltiesState", "BadWordsState"}


def check_runner(runner: Any) -> None:
    from vllm.utils.platform_utils import is_uva_available

    config, speculator = runner.vllm_config, runner.speculator
    parallel = config.parallel_config
    require(parallel.world_size == parallel.data_parallel_size == 1, "there are several ranks")
    require(not parallel.enable_eplb, "expert load balancing is on")
    require(
        config.kv_transfer_config is None
        and config.ec_transfer_config is None
        and runner.aux_output_connector is None,
        "a connector is configured",
    )
    require(
        not runner.is_pooling_model and not config.model_config.enable_prompt_embeds,
        "the model pools or takes prompt embeddings",
    )
    require(not config.cache_config.use_replayssm, "ReplaySSM is on")
    require(is_uva_available(), "the GPU cannot read host memory")
    backends = {group.backend.get_name() for groups in runner.attn_groups for group in groups}
    require(backends <= _BACKENDS, f"attention runs on {', '.join(sorted(backends - _BACKENDS))}")
    require(
        speculator is None
        or (
            type(speculator).__name__ == "MTPSpeculator"
            and speculator.draft_logits is None
            and runner.adaptive_verification is None
        ),
        "drafts are not a fixed number of greedy MTP drafts",
    )


def shape_of(step: Any) -> object | None:
    """All that a scheduler's output asks of the GPU, or None if no step can repeat this one."""
    if (
        not 0 < step.total_num_scheduled_tokens <= MAX_TOKENS
        or any(getattr(step, name) for name in _CHANGES)
        or any(step.scheduled_cached_reqs.new_block_ids)
    ):
        return None
    return (
        dict(step.num_scheduled_tokens),
        {request: len(drafts) for request, drafts in step.scheduled_spec_decode_tokens.items()},
        step.num_spec_tokens_to_schedule,
        step.skip_drafts,
        step.has_structured_output_requests,
    )


def full_graphs_in_step(runner: Any, state: Any) -> int:
    """How many it launches if no model runs outside one: the target's, then the drafter's two."""
    if runner.speculator is None:
        return 1
    return 3 if state.num_spec_tokens_to_schedule > 1 else 2


def sampling_repeats(sampler: Any, batch: Any) -> bool:
    """Whether sampling this batch needs nothing new from the host."""
    if (
        batch.has_structured_output_reqs
        or type(sampler).__name__ != "Sampler"
        or sampler.trace_replay_state is not None
        or sampler.return_sampling_mask
        or any(type(each).__name__ not in _STOCK_PROCESSORS for each in sampler.logits_processors)
    ):
        return False
    rows, states = batch.idx_mapping_np, sampler.sampling_states
    draws_seed_on_host = (
        sampler.use_flashinfer
        and not batch.num_draft_tokens
        and sampler.may_mask_logits[rows].any()
        and not (states.any_greedy(rows) or states.any_explicit_seed(rows))
    )
    return not draws_seed_on_host
