"""Launches the model on one new text request, from the scheduler's word alone.

vLLM's runner first enters a request in its tables on the GPU, and derives the model's inputs from
those with some fifteen launches. For a new request the host knows every input already.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from vllm_graft.adapters import gated_delta, gated_delta_prefill
from vllm_graft.adapters.graft import Symbol
from vllm_graft.kernels.gated_delta.layer import Checkpoints, Sequences
from vllm_graft.kernels.gated_delta.mixed import MixedBatch

_UPLOAD = Symbol("vllm.utils.torch_utils:async_tensor_h2d")
_NO_SLOT = Symbol("vllm.v1.attention.backends.utils:PAD_SLOT_ID")
_ENVS = Symbol("vllm.envs", uses="VLLM_MOE_SKIP_PADDING", since="0.36.0")
_CONTEXT = Symbol("vllm.forward_context:set_forward_context")
_DESCRIPTOR = Symbol("vllm.forward_context:BatchDescriptor")
_STATE_SPEC = Symbol("vllm.v1.kv_cache_interface:MambaSpec")
_COPY_BLOCKS = Symbol("vllm.v1.worker.utils:copy_kv_cache_blocks_inplace", since="0.36.0")
_DESCRIBE = Symbol("vllm.v1.worker.gpu.attn_utils:build_attn_metadata", since="0.36.0")
_READS = (
    Symbol(
        "vllm.v1.worker.gpu.model_runner:GPUModelRunner",
        uses="attn_groups block_tables cudagraph_manager device input_buffers kv_block_zeroer "
        "kv_cache_config kv_caches model model_state update_requests uses_inputs_embeds",
        since="0.36.0",
    ),
    Symbol(
        "vllm.v1.worker.gpu.block_table:BlockTables",
        uses="block_sizes compute_slot_mappings input_block_tables slot_mappings",
        since="0.36.0",
    ),
    Symbol(
        "vllm.v1.worker.gpu.input_batch:InputBuffers",
        uses="input_ids is_padding positions query_start_loc seq_lens",
        since="0.36.0",
    ),
    Symbol(
        "vllm.v1.worker.gpu.model_states.default:DefaultModelState",
        uses="dummy_inputs_embeds prepare_dummy_inputs",
        since="0.36.0",
    ),
    Symbol(
        "vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager",
        uses="dispatch run_pw_graph",
        since="0.36.0",
    ),
    Symbol("vllm.v1.worker.utils:KVBlockZeroer", uses="zero_block_ids", since="0.36.0"),
)

_CHECKPOINT_FIELDS = 4  # An offset and a slot, and the same for an earlier checkpoint.


@dataclass(frozen=True)
class _Chunk:
    """The request's tokens from `first` up to `end`, in a graph of `rows` rows."""

    request: Any
    first: int
    end: int
    rows: int

    @property
    def tokens(self) -> int:
        return self.end - self.first


class _ByLayer(dict[str, Any]):
    """Attention's part is made when its first layer asks, while the GPU runs those before it."""

    def __init__(self, describe_attention: Callable[[], dict[str, Any]]) -> None:
        self._describe_attention = describe_attention

    def __missing__(self, layer: str) -> Any:
        described = self._describe_attention()
        self.update(described)
        return described[layer]


class LonePrompt:
    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._groups, self._sizes = runner.attn_groups, runner.block_tables.block_sizes
        self._layers = [group.layer_names for group in runner.kv_cache_config.kv_cache_groups]
        holds_state = [
            isinstance(groups[0].kv_cache_spec, _STATE_SPEC.value) for groups in self._groups
        ]
        self._state_groups = [index for index, holds in enumerate(holds_state) if holds]
        self._attention_groups = [index for index, holds in enumerate(holds_state) if not holds]
        self._resumes = torch.tensor([[False], [True]], device=runner.device).unbind()

    def launch(self, step: Any) -> Any:
        """The model's output. Returns None, having done nothing, if no piecewise graph fits."""
        runner, (request,) = self._runner, step.scheduled_new_reqs
        first, tokens = request.num_computed_tokens, step.total_num_scheduled_tokens
        graph = runner.cudagraph_manager.dispatch(1, tokens, None, 0)
        if graph.cg_mode != gated_delta.GRAPH_MODE.value.PIECEWISE:
            return None
        chunk = _Chunk(request, first, first + tokens, graph.num_tokens)
        self._prepare_blocks(step, chunk)
        inputs, slots = self._fill_inputs(chunk), self._fill_slots(chunk)
        by_layer = _ByLayer(functools.partial(self._describe_attention, chunk))
        by_layer.update(self._describe_states(chunk, step.mamba_prefill_checkpoints or {}))
        with _CONTEXT(
            by_layer,
            runner.vllm_config,
            num_tokens=chunk.rows,
            cudagraph_runtime_mode=graph.cg_mode,
            batch_descriptor=_DESCRIPTOR(num_tokens=chunk.rows),
            slot_mapping=slots,
            is_padding=runner.input_buffers.is_padding[: chunk.rows],
        ):
            return runner.cudagraph_manager.run_pw_graph(runner.model, inputs)

    def _state_block(self, chunk: _Chunk, group: int, tokens: int) -> int:
        """The block that holds the request's state after so many tokens."""
        return int(chunk.request.block_ids[group][(tokens - 1) // self._sizes[group]])

    def _prepare_blocks(self, step: Any, chunk: _Chunk) -> None:
        """Each stage may read what the one before it wrote."""
        runner = self._runner
        if step.new_block_ids_to_zero:
            runner.kv_block_zeroer.zero_block_ids(step.new_block_ids_to_zero)
        moves = [
            (
                self._state_block(chunk, group, chunk.first),
                self._state_block(chunk, group, chunk.end),
            )
            for group in self._state_groups
            if chunk.first
        ]
        for copies in (
            step.kv_cache_block_copies,
            [(old, new) for old, new in moves if old != new],
        ):
            _COPY_BLOCKS(runner.kv_caches, runner.kv_cache_config.num_blocks, copies)

    def _fill_inputs(self, chunk: _Chunk) -> dict[str, Any]:
        """In the buffers that the graphs were captured on."""
        runner, tokens, rows = self._runner, chunk.tokens, chunk.rows
        buffers, state = runner.input_buffers, runner.model_state
        ids = numpy.array(chunk.request.prefill_token_ids[chunk.first : chunk.end], numpy.int32)
        uploaded = _UPLOAD(ids, out=buffers.input_ids[:tokens])
        inputs: dict[str, Any] = {"input_ids": buffers.input_ids[:rows], "inputs_embeds": None}
        if runner.uses_inputs_embeds:
            inputs = {"input_ids": None, "inputs_embeds": state.dummy_inputs_embeds(rows, uploaded)}
        inputs |= {"positions": buffers.positions[:rows], "intermediate_tensors": None}
        inputs |= state.prepare_dummy_inputs(1, rows)
        positions = torch.arange(chunk.first, chunk.end, out=buffers.positions[:tokens])
        if inputs["positions"].dim() > 1:  # Text has the same position on each of an image's axes.
            inputs["positions"][:, :tokens] = positions
        if _ENVS.value.VLLM_MOE_SKIP_PADDING:
            _UPLOAD(numpy.arange(rows) >= tokens, out=buffers.is_padding[:rows])
        return inputs

    def _fill_slots(self, chunk: _Chunk) -> dict[str, torch.Tensor]:
        by_layer: dict[str, torch.Tensor] = {}
        for group in self._attention_groups:
            size, blocks = self._sizes[group], numpy.array(chunk.request.block_ids[group])
            columns, offsets = numpy.divmod(numpy.arange(chunk.first, chunk.end), size)
            slots = numpy.full(chunk.rows, _NO_SLOT.value, numpy.int64)
            slots[: chunk.tokens] = blocks[columns] * size + offsets
            buffer = self._runner.block_tables.slot_mappings[group, : chunk.rows]
            by_layer |= dict.fromkeys(self._layers[group], _UPLOAD(slots, out=buffer))
        return by_layer

    def _describe_states(self, chunk: _Chunk, checkpoints: dict[int, Any]) -> dict[str, Any]:
        table = numpy.zeros((len(self._state_groups), 3 + _CHECKPOINT_FIELDS), numpy.int32)
        for row, group in zip(table, self._state_groups, strict=True):
            planned = checkpoints.get(group, {}).get(chunk.request.req_id, ())
            values = (0, chunk.tokens, self._state_block(chunk, group, chunk.end), *planned)
            row[: len(values)] = values
        by_layer: dict[str, Any] = {}
        uploaded = _UPLOAD(table, self._runner.device)
        for row, group in zip(uploaded, self._state_groups, strict=True):
            starts, slot, *stores = row.split((2, 1, *[1] * _CHECKPOINT_FIELDS))
            sequences = Sequences(
                starts,
                slot,
                self._resumes[chunk.first > 0],
                Checkpoints(*stores[:2]),
                earlier=Checkpoints(*stores[2:]),
            )
            batch = gated_delta_prefill.planned(MixedBatch(None, sequences, chunk.tokens))
            by_layer |= dict.fromkeys(self._layers[group], batch)
        return by_layer

    def _describe_attention(self, chunk: _Chunk) -> dict[str, Any]:
        runner, tables = self._runner, self._runner.block_tables
        for group in self._attention_groups:
            row, blocks = tables.input_block_tables[group][0], chunk.request.block_ids[group]
            _UPLOAD(numpy.pad(blocks, (0, len(row) - len(blocks))).astype(numpy.int32), out=row)
        starts = torch.tensor([0, chunk.tokens], dtype=torch.int32)
        length = torch.tensor([chunk.end], dtype=torch.int32)
        described: dict[str, Any] = _DESCRIBE(
            attn_groups=[
                groups * (index in self._attention_groups)
                for index, groups in enumerate(self._groups)
            ],
            num_reqs=1,
            num_tokens=chunk.tokens,
            query_start_loc_gpu=_UPLOAD(starts, out=runner.input_buffers.query_start_loc[:2]),
            query_start_loc_cpu=starts,
            max_query_len=chunk.tokens,
            seq_lens=_UPLOAD(length, out=runner.input_buffers.seq_lens[:1]),
            max_seq_len=chunk.end,
            block_tables=[table[:1] for table in tables.input_block_tables],
            slot_mappings=tables.slot_mappings[:, : chunk.rows],
            kv_cache_config=runner.kv_cache_config,
            seq_lens_cpu_upper_bound=length,
            positions=runner.input_buffers.positions[: chunk.rows],
            is_prefilling=torch.tensor([True]),
        )
        return described
