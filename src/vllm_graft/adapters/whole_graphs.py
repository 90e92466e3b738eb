"""Captures steps with prompts as single CUDA graphs, gated delta and attention included.

Those kernels take lengths, blocks and checkpoints from the GPU's memory, and need only bounds from
the host. So a graph is captured for its most tokens and requests, and for the longest context.
"""

import contextlib
import functools
import gc
import logging
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch

from vllm_graft.adapters import gated_delta, tape
from vllm_graft.adapters.graft import Symbol, require_declared
from vllm_graft.adapters.tape import Recorder, Tape
from vllm_graft.kernels.library import Unsupported, require

# Each costs time and memory at every start. Beyond the last, the GPU's work hides Python's.
SIZES = (16, 32, 64, 128, 192, 256, 384, 512, 640, 768, 896, 1024, 1280, 1536, 1792, 2048)
# Attention splits its keys to fill the card, and each split has a buffer for every row.
_MOST_SPLIT_ROWS = 2048

_WITHOUT_MEMORY = Symbol("vllm.utils.torch_utils:weak_ref_tensors")
_BUILDER = Symbol(
    "vllm.v1.attention.backends.flash_attn:FlashAttentionMetadataBuilder",
    uses="aot_schedule max_cudagraph_size max_num_splits scheduler_metadata",
)
_READS = (
    Symbol(
        "vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager",
        uses="capture_stream dispatch pool",
        since="0.36.0",
    ),
    Symbol(
        "vllm.v1.worker.gpu.model_runner:GPUModelRunner",
        uses="cudagraph_manager use_aux_hidden_state_outputs",
        since="0.36.0",
    ),
    Symbol("vllm.config.vllm:VllmConfig", uses="use_cumem_cudagraph_pool", since="0.36.0"),
)
_logger = logging.getLogger("vllm.graft")

Record = Callable[[int, Callable[[], Any]], Tape]
"""Makes a tape of a call that runs the model on so many rows."""


class Graphs(Protocol):
    sizes: list[int]

    def attention_builders(self) -> list[Any]: ...

    def capture(self, record: Record) -> None: ...


def piecewise_sizes(runner: Any, sizes: Sequence[int]) -> list[int]:
    """The nearest for which every kernel has been compiled and loaded, the largest first."""
    graphs = [runner.cudagraph_manager.dispatch(1, size, None, 0) for size in sizes]
    piecewise = gated_delta.GRAPH_MODE.value.PIECEWISE
    chosen = {graph.num_tokens for graph in graphs if graph.cg_mode == piecewise}
    return sorted((rows for rows in chosen if rows <= max(sizes)), reverse=True)


def capture(name: str, runner: Any, graphs: Graphs) -> bool:
    """Whether there are graphs to use. If not, the log says why."""
    for module in (sys.modules[__name__], tape):
        require_declared(module)
    manager, builders = runner.cudagraph_manager, graphs.attention_builders()
    try:
        require(not runner.vllm_config.use_cumem_cudagraph_pool, "sleep mode offloads graphs")
        require(not runner.use_aux_hidden_state_outputs, "the model returns several layers' states")
        require(
            all(_BUILDER.is_type_of(builder) and builder.aot_schedule for builder in builders),
            "attention is not FlashAttention 3",
        )
    except Unsupported as reason:
        _logger.info("graft: %s is off: %s", name, reason)
        return False
    recorder = Recorder(shared=(manager.pool, manager.capture_stream))
    start, free = time.perf_counter(), torch.cuda.mem_get_info()[0]
    try:
        graphs.capture(functools.partial(_record, recorder, builders))
    except Exception:
        _logger.warning("graft: %s is off: its capture failed", name, exc_info=True)
        recorder.recover()
        return False
    if not graphs.sizes:
        _logger.info("graft: %s is off: vLLM has no piecewise graph of its sizes", name)
        return False
    torch.cuda.synchronize()
    cost = time.perf_counter() - start, (free - torch.cuda.mem_get_info()[0]) / 2**20
    _logger.info("graft: %s took %.1f s and %d MiB for %d sizes", name, *cost, len(graphs.sizes))
    return True


def _record(recorder: Recorder, builders: list[Any], rows: int, call: Callable[[], Any]) -> Tape:
    """Like a piecewise graph's output, this one's lasts until any other graph of vLLM's runs."""

    def scheduled_call() -> Any:
        with contextlib.ExitStack() as stack:
            for builder in builders:
                stack.enter_context(own_schedule(builder, rows))
            return _WITHOUT_MEMORY(call())

    with contextlib.ExitStack() as stack:
        if gc.isenabled():  # A finaliser that frees a graph or a kernel would end the capture.
            gc.disable()
            stack.callback(gc.enable)
        return recorder.record(scheduled_call)


@contextlib.contextmanager
def own_schedule(builder: Any, rows: int) -> Iterator[None]:
    """Fixes the most splits. Up to that, FlashAttention chooses on the GPU from the real lengths.

    Its choice goes to a new buffer. The builder's holds that for vLLM's own description of the
    step, which a drafter reads after the model has run.
    """
    before = builder.max_num_splits, builder.max_cudagraph_size, builder.scheduler_metadata
    builder.max_num_splits = max(1, min(builder.max_num_splits, _MOST_SPLIT_ROWS // rows))
    builder.max_cudagraph_size = rows
    builder.scheduler_metadata = torch.empty_like(builder.scheduler_metadata)
    try:
        yield
    finally:
        builder.max_num_splits, builder.max_cudagraph_size, builder.scheduler_metadata = before
