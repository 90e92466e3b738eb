"""Has the V1 model runner capture small decode graphs uncompiled, and reuse a step's inputs."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

from vllm_graft.adapters.graft import Symbol, report_ready
from vllm_graft.adapters.v0_22 import decoder, reuse
from vllm_graft.kernels.library import Unsupported

_RUNNER = Symbol(
    "vllm.v1.worker.gpu_model_runner:GPUModelRunner",
    wraps="_warmup_and_capture capture_model",
    uses="get_model",
)
_GRAPH_MODE = Symbol("vllm.config.compilation:CUDAGraphMode", uses="FULL")
_READS = (Symbol("vllm.forward_context:BatchDescriptor", uses="num_tokens uniform"),)
_logger = logging.getLogger("vllm.graft")


def extend(stock: dict[str, Any]) -> None:
    _RUNNER.wrap(_warmup_and_capture=_capture_graph, capture_model=_capture_model)


@contextlib.contextmanager
def uncompiled(model: Any) -> Iterator[None]:
    """Runs the Python of the modules that hold our chain of kernels."""
    settings = [(module, module.do_not_compile) for module in _chained(model)]
    try:
        for module, _ in settings:
            module.do_not_compile = True
        yield
    finally:
        for module, setting in settings:
            module.do_not_compile = setting


def _chained(model: Any) -> list[Any]:
    return [module for module in model.modules() if vars(module).get("graft_chained")]


def _capture_graph(
    stock: Callable[..., None],
    runner: Any,
    desc: Any,
    cudagraph_runtime_mode: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    """The warm-up runs uncompiled too, so that nothing is built or tuned during the capture."""
    is_ours = (
        cudagraph_runtime_mode == _GRAPH_MODE.value.FULL
        and desc.uniform
        and desc.num_tokens <= decoder.MAX_TOKENS
    )
    with uncompiled(runner.get_model()) if is_ours else contextlib.nullcontext():
        stock(runner, desc, cudagraph_runtime_mode, *args, **kwargs)


def _capture_model(stock: Callable[..., int], runner: Any) -> int:
    size = stock(runner)
    if _chained(runner.get_model()):
        try:
            reuse.check_runner(runner)
        except Unsupported as reason:
            _logger.info("graft: %s is off: %s", reuse.NAME, reason)
        else:
            reuse.attach(runner)
            report_ready(reuse.NAME, "for steady decode steps")
    return size
