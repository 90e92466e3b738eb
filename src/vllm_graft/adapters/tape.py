"""Records the GPU work of a call into vLLM, so that it can be repeated without the Python."""

import functools
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch


@dataclass
class Tape:
    """CUDA graphs in order. Each play writes new values into the tensors of the same `result`."""

    result: Any = None
    graphs: list[Callable[[], object]] = field(default_factory=list)
    constants: list[torch.Tensor] = field(default_factory=list)

    def play(self) -> Any:
        for replay in self.graphs:
            replay()
        return self.result


class Recorder:
    """Its tapes share memory, so play them in the order of their recording and drop them together.

    A recording runs the call's Python and none of its GPU work.
    """

    active: ClassVar["Recorder | None"] = None
    vllm_graphs_launched: ClassVar[int] = 0

    def __init__(self) -> None:
        _hook_into_vllm()
        # torch hands out streams in a circle. vLLM's captures use those of normal priority.
        self._stream = torch.cuda.Stream(priority=-1)
        self._pool = torch.cuda.graph_pool_handle()
        # A pool whose last graph is gone cannot be used again.
        self._holds_pool = self.record(lambda: torch.zeros(1, device="cuda"))

    def record(self, call: Callable[[], Any]) -> Tape:
        self._tape, self._serving_stream = Tape(), torch.cuda.current_stream()
        with torch.cuda.stream(self._stream):
            self._begin_graph()
            Recorder.active = self
            try:
                self._tape.result = call()
            finally:
                Recorder.active = None
                self._end_graph()
        tape, self._tape = self._tape, Tape()
        return tape

    def splice(self, replay: Callable[[], object]) -> None:
        """Puts another graph's launch on the tape: one capture cannot hold another."""
        self._end_graph()
        self._tape.graphs.append(replay)
        self._begin_graph()

    def constant(self, upload: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Uploads now, and once. A recorded upload would read a host buffer long since reused."""
        with torch.cuda.stream(self._serving_stream):
            self._tape.constants.append(upload())
        return self._tape.constants[-1]

    def _begin_graph(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin(self._pool, capture_error_mode="relaxed")

    def _end_graph(self) -> None:
        graph, self._graph = self._graph, None
        if graph is None:  # It failed to end at a splice.
            return
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            graph.capture_end()
        if not any("Graph is empty" in str(warning.message) for warning in caught):
            self._tape.graphs.append(graph.replay)


@functools.cache
def _hook_into_vllm() -> None:
    from vllm.utils.torch_utils import async_tensor_h2d as stock_upload
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

    stock_launch = CudaGraphManager.run_fullgraph

    @functools.wraps(stock_launch)
    def launch(manager: Any, descriptor: Any) -> None:
        Recorder.vllm_graphs_launched += 1
        if Recorder.active:
            Recorder.active.splice(functools.partial(stock_launch, manager, descriptor))
        else:
            stock_launch(manager, descriptor)

    @functools.wraps(stock_upload)
    def upload(data: Any, device: Any = None, dtype: Any = None, out: Any = None) -> torch.Tensor:
        if not Recorder.active:
            return stock_upload(data, device, dtype, out)
        if out is None:
            return Recorder.active.constant(lambda: stock_upload(data, device, dtype)).clone()
        return out.copy_(
            Recorder.active.constant(lambda: stock_upload(data, out.device, out.dtype))
        )

    CudaGraphManager.run_fullgraph = launch
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.") and vars(module).get("async_tensor_h2d") is stock_upload:
            vars(module)["async_tensor_h2d"] = upload
