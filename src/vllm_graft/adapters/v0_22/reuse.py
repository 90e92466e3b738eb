"""Advances the last step's inputs by one token while the same requests go on decoding.

The V1 runner builds them afresh for every step and cache group, in some 60 small launches from
Python. Between two such steps only the tokens, positions, lengths and attention's slots and
schedule differ. A recurrent state moves only when its request gets a new cache block.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from vllm_graft.adapters.graft import Symbol, around, note_launch
from vllm_graft.kernels.library import require

NAME = "input reuse"

# `attach` wraps the first four methods in one runner and its builder, and not in their classes.
_READS = (
    Symbol(
        "vllm.v1.worker.gpu_model_runner:GPUModelRunner",
        wraps="_build_attention_metadata _dummy_run _prepare_inputs",
        uses="_compute_prev_positions _prepare_input_ids arange_np attn_groups "
        "discard_request_mask enable_prompt_embeds input_batch input_ids is_pooling_model "
        "mrope_positions optimistic_seq_lens_cpu positions query_start_loc seq_lens uses_mrope",
    ),
    Symbol("vllm.v1.attention.backends.flash_attn:FlashAttentionMetadataBuilder", wraps="build"),
    Symbol(
        "vllm.v1.worker.gpu_input_batch:InputBatch",
        uses="block_table num_computed_tokens_cpu num_prompt_tokens num_reqs req_ids token_ids_cpu",
    ),
    Symbol("vllm.v1.worker.block_table:BlockTable", uses="compute_slot_mapping"),
    Symbol("vllm.v1.core.sched.output:CachedRequestData", uses="new_block_ids resumed_req_ids"),
)


def check_runner(runner: Any) -> None:
    config = runner.vllm_config
    parallel = config.parallel_config
    require(config.speculative_config is None, "there are drafts")
    require(
        parallel.world_size == parallel.tensor_parallel_size
        and parallel.data_parallel_size == parallel.decode_context_parallel_size == 1,
        "there is parallelism other than by tensor",
    )
    require(
        config.kv_transfer_config is None and config.ec_transfer_config is None,
        "a connector is configured",
    )
    require(
        not runner.is_pooling_model and not runner.enable_prompt_embeds,
        "the model pools or takes prompt embeddings",
    )
    require(not config.model_config.enable_return_routed_experts, "routed experts are returned")
    backends = [group.backend.get_name() for _, group in _attention_groups(runner)]
    require(backends == ["FLASH_ATTN"], f"attention runs on {', '.join(backends)}")


def _attention_groups(runner: Any) -> list[tuple[int, Any]]:
    """Each with the index of its block table."""
    return [
        (index, group)
        for index, groups in enumerate(runner.attn_groups)
        for group in groups
        if group.backend.get_name() != "GDN_ATTN"
    ]


def attach(runner: Any) -> None:
    """Call it once the attention groups are final."""
    ((index, group),) = _attention_groups(runner)
    reuse = runner.graft_reuse = InputReuse(runner, index, group)
    for owner, method, handler in (
        (runner, "_prepare_inputs", reuse.prepare_inputs),
        (runner, "_build_attention_metadata", reuse.build_metadata),
        (runner, "_dummy_run", reuse.dummy_run),
        (group.get_metadata_builder(), "build", reuse.note_attention),
    ):
        around(owner, method, handler)


@dataclass
class _Decode:
    """A step in which every request read one token of its output and sampled the next."""

    requests: list[str]
    computed: Any  # Each request's tokens before the step.
    inputs: Any
    counters: list[torch.Tensor]  # What grows by one in the next step.
    build_arguments: dict[str, Any] | None = None
    metadata: Any = None
    attention: Any = None  # What attention's metadata was built from.


class InputReuse:
    """Any other step runs stock code, and may be the first of a new run."""

    def __init__(self, runner: Any, table_index: int, group: Any) -> None:
        self.steps_reused = 0
        self._runner, self._table_index, self._group = runner, table_index, group
        self._last: _Decode | None = None

    def prepare_inputs(self, stock: Callable[..., Any], step: Any, token_counts: Any) -> Any:
        if self._last is not None and self._continues(self._last, step):
            self._advance(self._last, step)
            self.steps_reused += 1
            note_launch(NAME)
            return self._last.inputs
        self._last = None
        inputs = stock(step, token_counts)
        self._last = self._describe(step, inputs)
        return inputs

    def build_metadata(self, stock: Callable[..., Any], **arguments: Any) -> Any:
        last = self._last
        if last is None:
            return stock(**arguments)
        # vLLM may choose cascade attention, and so other padding, for any step.
        shape = {name: arguments[name] for name in ("num_reqs_padded", "num_tokens_padded")}
        shape["cascade"] = arguments["cascade_attn_prefix_lens"]
        if shape != last.build_arguments or shape["cascade"] is not None:
            last.build_arguments, last.metadata = shape, stock(**arguments)
            return last.metadata
        last.attention.max_seq_len += 1
        built = self._group.get_metadata_builder().build(0, last.attention)
        last.metadata[0].update(dict.fromkeys(self._group.layer_names, built))
        return last.metadata

    def note_attention(
        self,
        stock: Callable[..., Any],
        common_prefix_len: int,
        common_attn_metadata: Any,
        **options: Any,
    ) -> Any:
        if self._last is not None:
            self._last.attention = common_attn_metadata
        return stock(common_prefix_len, common_attn_metadata, **options)

    def dummy_run(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._last = None  # It overwrites the inputs.
        return stock(*args, **kwargs)

    def _describe(self, step: Any, inputs: Any) -> _Decode | None:
        runner, batch = self._runner, self._runner.input_batch
        count = batch.num_reqs
        computed = batch.num_computed_tokens_cpu[:count]
        if (
            step.total_num_scheduled_tokens != count
            or (computed < batch.num_prompt_tokens[:count]).any()
            or runner.discard_request_mask.np[:count].any()
        ):
            return None
        lengths = (runner.positions, runner.seq_lens, runner.optimistic_seq_lens_cpu)
        counters = [tensor[:count] for tensor in lengths]
        if runner.uses_mrope:
            counters.append(runner.mrope_positions.gpu[:, :count])
        return _Decode(list(batch.req_ids), computed.copy(), inputs, counters)

    def _continues(self, last: _Decode, step: Any) -> bool:
        batch, running = self._runner.input_batch, step.scheduled_cached_reqs
        return bool(
            step.total_num_scheduled_tokens == len(last.requests)
            and not (step.scheduled_new_reqs or running.resumed_req_ids)
            and not any(running.new_block_ids)
            and batch.req_ids == last.requests
            and (batch.num_computed_tokens_cpu[: batch.num_reqs] == last.computed + 1).all()
        )

    def _advance(self, last: _Decode, step: Any) -> None:
        runner, batch, count = self._runner, self._runner.input_batch, len(last.requests)
        last.computed += 1
        for counter in last.counters:
            counter.add_(1)
        batch.block_table[self._table_index].compute_slot_mapping(
            count, runner.query_start_loc.gpu, last.counters[0]
        )
        # Under asynchronous scheduling these are placeholders, and vLLM takes the sampled tokens.
        runner.input_ids.np[:count] = batch.token_ids_cpu[runner.arange_np[:count], last.computed]
        runner._compute_prev_positions(count)
        runner._prepare_input_ids(step, count, count, runner.query_start_loc.np[1 : count + 1])
