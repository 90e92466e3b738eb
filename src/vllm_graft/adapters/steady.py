"""When a step of vLLM's model runner launches exactly what the step before it did.

Positions, lengths and sampled tokens advance on the GPU. Of the host's values only the bound on
sequence lengths moves. Under a full graph, the attention back ends named here do not depend on it.
"""

from typing import Any

from vllm_graft.adapters import state_ring
from vllm_graft.adapters.graft import Symbol
from vllm_graft.adapters.sampler import has_stock_processors, takes
from vllm_graft.kernels.library import require

# Larger steps take the GPU longer than they take the host, to whose work drafts add much.
MAX_REQUESTS, MAX_TOKENS = 16, 32

SPECULATOR = Symbol(
    "vllm.v1.worker.gpu.spec_decode.mtp.speculator:MTPSpeculator",
    wraps="propose",
    uses="draft_logits",
)
_HAS_UVA = Symbol("vllm.utils.platform_utils:is_uva_available")
_SAMPLER = Symbol(
    "vllm.v1.worker.gpu.sample.sampler:Sampler",
    uses="may_mask_logits return_sampling_mask sampling_states trace_replay_state use_flashinfer",
)
_STEP = Symbol(
    "vllm.v1.core.sched.output:SchedulerOutput",
    uses="has_structured_output_requests num_scheduled_tokens num_spec_tokens_to_schedule "
    "pending_structured_output_tokens scheduled_cached_reqs scheduled_spec_decode_tokens "
    "skip_drafts total_num_scheduled_tokens",
)
_LATER_STEP = Symbol(
    "vllm.v1.core.sched.output:SchedulerOutput",
    uses="encoder_cache_epoch has_structured_output_spec_decode iteration_details",
    since="0.35.0",
)
_RUNNING = Symbol(
    "vllm.v1.core.sched.output:CachedRequestData",
    uses="new_block_ids num_computed_tokens num_output_tokens req_ids",
)
_READS = (
    Symbol(
        "vllm.v1.worker.gpu.model_runner:GPUModelRunner",
        uses="adaptive_verification attn_groups aux_output_connector is_pooling_model speculator",
    ),
    Symbol("vllm.v1.worker.gpu.model_runner:ExecuteModelState", uses="num_spec_tokens_to_schedule"),
    Symbol(
        "vllm.v1.worker.gpu.input_batch:InputBatch",
        uses="has_structured_output_reqs idx_mapping_np num_draft_tokens",
    ),
    Symbol("vllm.v1.worker.gpu.sample.states:SamplingStates", uses="any_explicit_seed any_greedy"),
    Symbol("vllm.config.vllm:VllmConfig", uses="ec_transfer_config kv_transfer_config"),
    Symbol("vllm.config.cache:CacheConfig", uses="use_replayssm"),
    Symbol("vllm.config.model:ModelConfig", uses="enable_prompt_embeds"),
    Symbol("vllm.config.parallel:ParallelConfig", uses="enable_eplb"),
    Symbol("vllm.config.compilation:CUDAGraphMode", uses="has_full_cudagraphs"),
)

# A step is steady only if every field but these is empty, whether or not we know what it means.
STEP_FIELDS = frozenset(_STEP.uses.split() + _LATER_STEP.uses.split())
_RUNNING_FIELDS = frozenset(_RUNNING.uses.split())
_BACKENDS = {"FLASH_ATTN", "GDN_ATTN"}


def check_runner(runner: Any) -> None:
    config, speculator = runner.vllm_config, runner.speculator
    parallel = config.parallel_config
    require(
        config.compilation_config.cudagraph_mode.has_full_cudagraphs(),
        "decode has no full CUDA graphs",
    )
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
    require(not config.cache_config.use_replayssm or state_ring.takes(config), "ReplaySSM is on")
    require(_HAS_UVA(), "the GPU cannot read host memory")
    backends = {group.backend.get_name() for groups in runner.attn_groups for group in groups}
    require(backends <= _BACKENDS, f"attention runs on {', '.join(sorted(backends - _BACKENDS))}")
    require(
        speculator is None
        or (
            SPECULATOR.is_type_of(speculator)
            and speculator.draft_logits is None
            and runner.adaptive_verification is None
        ),
        "drafts are not a fixed number of greedy MTP drafts",
    )


def shape_of(step: Any) -> object | None:
    """All that a scheduler's output asks of the GPU, or None if no step can repeat this one."""
    if (
        not 0 < step.total_num_scheduled_tokens <= MAX_TOKENS
        or len(step.num_scheduled_tokens) > MAX_REQUESTS
        or sets_other_fields(step, STEP_FIELDS)
        or sets_other_fields(step.scheduled_cached_reqs, _RUNNING_FIELDS)
        or any(step.scheduled_cached_reqs.new_block_ids)
    ):
        return None
    return (
        dict(step.num_scheduled_tokens),
        {request: len(drafts) for request, drafts in step.scheduled_spec_decode_tokens.items()},
        step.num_spec_tokens_to_schedule,
        step.skip_drafts,
        step.has_structured_output_requests,
        getattr(step, "has_structured_output_spec_decode", False),
        getattr(step, "encoder_cache_epoch", 0),
    )


def sets_other_fields(record: Any, known: frozenset[str]) -> bool:
    """The private ones are what vLLM has derived from the others."""
    return any(
        value for name, value in vars(record).items() if name not in known and name[0] != "_"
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
        or not _SAMPLER.is_type_of(sampler)
        or sampler.trace_replay_state is not None
        or sampler.return_sampling_mask
        or not has_stock_processors(sampler)
    ):
        return False
    rows, states = batch.idx_mapping_np, sampler.sampling_states
    draws_seed_on_host = (
        sampler.use_flashinfer
        and not batch.num_draft_tokens
        and sampler.may_mask_logits[rows].any()
        and not (states.any_greedy(rows) or states.any_explicit_seed(rows))
    )
    return takes(sampler, batch) or not draws_seed_on_host
