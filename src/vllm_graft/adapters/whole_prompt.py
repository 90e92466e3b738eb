"""Runs a lone prompt as one CUDA graph.

The graph is captured on a table that holds all that differs between prompts. A step is then one
upload and one launch.
"""

import bisect
import dataclasses
import functools
from collections.abc import Hashable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy
import torch

from vllm_graft.adapters import whole_graphs
from vllm_graft.adapters.graft import Symbol, note_launch, report_ready
from vllm_graft.adapters.lone_prompt import STATE_FIELDS, UPLOAD, Chunk, LonePrompt
from vllm_graft.adapters.model_call import NO_SLOT
from vllm_graft.adapters.tape import Tape
from vllm_graft.adapters.whole_graphs import SIZES

NAME = "the whole-prompt graph"
_ALIGNMENT = 128

_READS = (
    Symbol("vllm.v1.worker.gpu.model_runner:GPUModelRunner", uses="max_model_len", since="0.36.0"),
)


class _Table:
    """Arrays in one buffer on the host and in one on the device."""

    def __init__(
        self, fields: dict[Hashable, tuple[torch.dtype, tuple[int, ...]]], device: torch.device
    ) -> None:
        sizes = [dtype.itemsize * int(numpy.prod(shape)) for dtype, shape in fields.values()]
        starts = numpy.cumsum([0, *(size + -size % _ALIGNMENT for size in sizes)]).tolist()
        self._source = torch.zeros(starts[-1], dtype=torch.uint8, device="cpu")
        self._target = torch.zeros_like(self._source, device=device)

        def views(buffer: torch.Tensor) -> dict[Hashable, torch.Tensor]:
            places = zip(fields.items(), starts, sizes, strict=False)
            return {
                name: buffer[start : start + size].view(dtype).view(shape)
                for (name, (dtype, shape)), start, size in places
            }

        self.host = {name: view.numpy() for name, view in views(self._source).items()}
        self.device = views(self._target)

    def upload(self) -> None:
        """The host's arrays may be written again at once, because vLLM stages a copy of them."""
        UPLOAD(self._source, out=self._target)


class WholePrompt(LonePrompt):
    """A prompt that none of its graphs holds runs piecewise."""

    def __init__(self, runner: Any) -> None:
        super().__init__(runner)
        self.sizes: list[int] = []
        self._graphs: dict[int, tuple[_Table, Tape]] = {}

    @torch.inference_mode()
    def capture(self, record: whole_graphs.Record, sizes: Sequence[int] = SIZES) -> None:
        captured = {}
        for rows in whole_graphs.piecewise_sizes(self._runner, sizes):
            table = self._new_table(rows)
            captured[rows] = table, record(rows, functools.partial(self._forward, table))
        for rows, (table, graph) in captured.items():  # A first launch also loads the graph.
            self._fill_with_padding(table, rows)
            table.upload()
            graph.play()
        self._graphs, self.sizes = captured, sorted(captured)

    def _run(self, chunk: Chunk) -> Any:
        index = bisect.bisect_left(self.sizes, chunk.tokens)
        if index == len(self.sizes):
            return super()._run(chunk)
        table, graph = self._graphs[self.sizes[index]]
        self._fill(table, dataclasses.replace(chunk, rows=self.sizes[index]))
        table.upload()
        output = graph.play()
        note_launch(NAME)
        return output[: chunk.rows]  # vLLM goes on with the rows of its own graph.

    def _new_table(self, rows: int) -> _Table:
        fields: dict[Hashable, tuple[torch.dtype, tuple[int, ...]]] = {
            "ids": (torch.int32, (rows,)),
            "positions": (torch.int64, (rows,)),
            "is_padding": (torch.bool, (rows,)),
            "starts": (torch.int32, (2,)),
            "length": (torch.int32, (1,)),
            "resumes": (torch.bool, (1,)),
            "states": (torch.int32, (len(self._state_groups), STATE_FIELDS)),
        }
        for group in self._attention_groups:
            width = self._runner.block_tables.input_block_tables[group].shape[1]
            fields["blocks", group] = torch.int32, (1, width)
            fields["slots", group] = torch.int64, (rows,)
        return _Table(fields, self._runner.device)

    def _fill(self, table: _Table, chunk: Chunk) -> None:
        host, tokens = table.host, chunk.tokens
        _set_front(host["ids"], chunk.ids)
        _set_front(host["positions"], numpy.arange(chunk.first, chunk.end))
        host["is_padding"][:tokens], host["is_padding"][tokens:] = False, True
        host["starts"][1], host["length"][0] = tokens, chunk.end
        host["resumes"][0], host["states"][:] = chunk.first > 0, self._plan_states(chunk)
        for group in self._attention_groups:
            _set_front(host["blocks", group][0], chunk.request.block_ids[group])
            host["slots", group][:] = self._plan_slots(chunk, group)

    def _fill_with_padding(self, table: _Table, rows: int) -> None:
        """One token that reads the null block, and stores nothing."""
        blocks = [[0]] * len(self._groups)
        request = SimpleNamespace(req_id="", prefill_token_ids=[0], block_ids=blocks)
        self._fill(table, Chunk(request, 0, 1, rows, {}))
        table.host["is_padding"][:] = True
        for group in self._attention_groups:
            table.host["slots", group][:] = NO_SLOT.value

    def _forward(self, table: _Table) -> Any:
        """It leaves garbage in the padded rows of gated delta, as attention does in its own."""
        runner, given, groups = self._runner, table.device, range(len(self._groups))
        rows = len(given["ids"])
        inputs = self._model_inputs(given["ids"], given["positions"], rows)
        slots = [given.get(("slots", group)) for group in groups]
        by_layer = self._describe_states(given["states"], given["resumes"], rows)
        by_layer |= self._describe_attention(
            rows,
            max(rows, runner.max_model_len),
            query_start_loc_gpu=given["starts"],
            seq_lens=given["length"],
            block_tables=[given.get(("blocks", group)) for group in groups],
            slot_mappings=slots,
            positions=given["positions"],
        )
        with self._context(by_layer, slots, given["is_padding"]):
            return runner.model(**inputs)


def _set_front(array: numpy.ndarray, values: Any) -> None:
    array[: len(values)], array[len(values) :] = values, 0


def bind(runner: Any) -> None:
    """For a runner that has the head start. It keeps that as it is, unless all is captured."""
    prompts = WholePrompt(runner)
    if whole_graphs.capture(NAME, runner, prompts):
        runner.graft_lone_prompt = prompts
        report_ready(NAME, f"for a lone prompt of up to {prompts.sizes[-1]} tokens")
