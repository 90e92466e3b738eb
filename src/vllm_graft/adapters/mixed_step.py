"""Runs a step with prompts and other requests as one CUDA graph.

vLLM prepares the step as always, because only the GPU knows the running requests' tokens and
lengths. The graph reads attention's inputs from the runner's buffers, which vLLM pads for its own
full graphs. Gated delta's are copied to buffers of the graph.
"""

import bisect
import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from vllm_graft.adapters import gated_delta, gated_delta_prefill, whole_graphs
from vllm_graft.adapters.graft import Symbol, note_launch, report_ready, require_declared
from vllm_graft.adapters.model_call import NO_SLOT, ModelCall
from vllm_graft.adapters.tape import Tape
from vllm_graft.adapters.whole_graphs import SIZES
from vllm_graft.kernels.gated_delta.mixed import MixedBatch
from vllm_graft.kernels.gated_delta.standing import StandingBatch

NAME = "the mixed-step graph"

MOST_REQUESTS = 64  # With more, the GPU's work hides Python's.
MOST_PROMPTS = 4  # Each place that stays empty still costs the prefill a block for every half head.

_GRAPHS = Symbol(
    "vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager", wraps="run_pw_graph", since="0.36.0"
)
_READS = (
    Symbol(
        "vllm.v1.worker.gpu.model_runner:GPUModelRunner",
        uses="block_tables cudagraph_manager device input_buffers max_model_len model "
        "prepare_inputs",
        since="0.36.0",
    ),
    Symbol(
        "vllm.v1.worker.gpu.block_table:BlockTables",
        uses="gather_block_tables input_block_tables slot_mappings",
        since="0.36.0",
    ),
    Symbol(
        "vllm.v1.worker.gpu.input_batch:InputBuffers",
        uses="input_ids positions query_start_loc seq_lens",
        since="0.36.0",
    ),
    Symbol("vllm.v1.worker.gpu.input_batch:prepare_pos_seq_lens", since="0.36.0"),
    Symbol("vllm.config.vllm:VllmConfig", uses="num_speculative_tokens"),
)


@dataclass(frozen=True)
class _Graph:
    tape: Tape
    states: list[StandingBatch]  # One for each cache group of states.
    requests: int
    addresses: dict[str, int]


class MixedStep(ModelCall):
    def __init__(self, runner: Any) -> None:
        super().__init__(runner)
        self.sizes: list[int] = []
        self._graphs: dict[int, _Graph] = {}

    @torch.inference_mode()
    def capture(self, record: whole_graphs.Record, sizes: Sequence[int] = SIZES) -> None:
        runner, captured = self._runner, {}
        drafts = runner.vllm_config.num_speculative_tokens
        for rows in whole_graphs.piecewise_sizes(runner, sizes):
            requests = min(rows, MOST_REQUESTS, len(runner.input_buffers.seq_lens))
            room = rows, requests, min(requests, MOST_PROMPTS), drafts, runner.device
            states = [StandingBatch(*room) for _ in self._state_groups]
            tape = record(rows, functools.partial(self._forward, rows, requests, states))
            captured[rows] = _Graph(tape, states, requests, _addresses(self._inputs(rows)))
        self._fill_with_padding()
        for graph in captured.values():  # A first launch also loads the graph.
            graph.tape.play()
        self._graphs, self.sizes = captured, sorted(captured)

    def run(self, inputs: dict[str, Any]) -> Any:
        """The model's output. Returns None, having done nothing, if no graph holds the step."""
        rows = inputs["positions"].shape[-1]
        index = bisect.bisect_left(self.sizes, rows)
        if index == len(self.sizes) or not (plans := self._plans()):
            return None
        graph = self._graphs[self.sizes[index]]
        if (
            not 1 < plans[0].count <= graph.requests  # A lone prompt is the head start's.
            or not all(map(StandingBatch.holds, graph.states, plans))
            or _addresses(inputs) != graph.addresses
        ):
            return None
        for standing, plan in zip(graph.states, plans, strict=True):
            standing.load(plan)
        output = graph.tape.play()
        note_launch(NAME)
        return output[:rows]

    def _plans(self) -> list[MixedBatch]:
        """There are none in a profiling run."""
        by_layer = gated_delta.FORWARD_CONTEXT().attn_metadata or {}
        batches = [by_layer.get(self._layers[group][0]) for group in self._state_groups]
        return list(map(gated_delta_prefill.plan_of, batches)) if all(batches) else []

    def _inputs(self, rows: int) -> dict[str, Any]:
        buffers = self._runner.input_buffers
        return self._arguments(buffers.input_ids[:rows], buffers.positions[:rows])

    def _fill_with_padding(self) -> None:
        """One token that reads the null block, and stores nothing."""
        buffers, tables = self._runner.input_buffers, self._runner.block_tables
        buffers.query_start_loc[0], buffers.query_start_loc[1:] = 0, 1
        buffers.seq_lens[0], buffers.seq_lens[1:] = 1, 0
        tables.slot_mappings[:, 0] = NO_SLOT.value
        for table in tables.input_block_tables:
            table[0] = 0

    def _forward(self, rows: int, requests: int, states: list[StandingBatch]) -> Any:
        runner = self._runner
        buffers, tables = runner.input_buffers, runner.block_tables
        starts = buffers.query_start_loc[: requests + 1]
        # vLLM has marked the padding only as far as its own graph would go.
        is_padding = torch.arange(rows, device=runner.device) >= starts[-1]
        slots = tables.slot_mappings[:, :rows].masked_fill(is_padding, NO_SLOT.value)
        by_layer = self._describe_attention(
            rows,
            max(rows, runner.max_model_len),
            query_start_loc_gpu=starts,
            seq_lens=buffers.seq_lens[:requests],
            block_tables=[table[:requests] for table in tables.input_block_tables],
            slot_mappings=slots,
            positions=buffers.positions[:rows],
        )
        for group, standing in zip(self._state_groups, states, strict=True):
            planned = gated_delta_prefill.planned(standing.batch)
            by_layer |= dict.fromkeys(self._layers[group], planned)
        with self._context(by_layer, slots, is_padding):
            return runner.model(**self._inputs(rows))


def _addresses(inputs: dict[str, Any]) -> dict[str, int]:
    return {name: value.data_ptr() for name, value in inputs.items() if value is not None}


def bind(runner: Any) -> None:
    """For a runner that has the head start."""
    require_declared(sys.modules[__name__])
    steps = MixedStep(runner)
    if whole_graphs.capture(NAME, runner, steps):
        use(runner, steps)
        report_ready(NAME, f"for prompts beside other requests, up to {steps.sizes[-1]} tokens")


def use(runner: Any, steps: MixedStep | None) -> None:
    _GRAPHS.wrap(run_pw_graph=_run_model)
    runner.cudagraph_manager.graft_mixed_step = steps


def _run_model(stock: Callable[..., Any], manager: Any, model: Any, inputs: dict[str, Any]) -> Any:
    steps = getattr(manager, "graft_mixed_step", None)  # A drafter's manager has none.
    output = None if steps is None else steps.run(inputs)
    return stock(manager, model, inputs) if output is None else output
