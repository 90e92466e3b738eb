"""A worker that logs when each phase of its start ends, and what Triton compiles meanwhile."""

import functools
import json
import os
import time
from collections.abc import Callable
from typing import Any

from triton import knobs
from triton.runtime import build
from triton.runtime.autotuner import Autotuner

from benchmarks.start.events import PHASES, VARIABLE
from scripts.harness.worker import RefillingWorker
from vllm_graft.caches.triton_kernels import name_of, parameters_of
from vllm_graft.caches.variants import describe


def _log(event: str, **fields: Any) -> None:
    with open(os.environ[VARIABLE], "a") as file:
        file.write(json.dumps({"event": event, "time": time.time(), **fields}) + "\n")


def _timed(owner: Any, method: str) -> None:
    stock: Callable[..., Any] = getattr(owner, method)

    @functools.wraps(stock)
    def call(*args: Any, **kwargs: Any) -> Any:
        began = time.time()
        result = stock(*args, **kwargs)
        _log(method, seconds=time.time() - began)
        return result

    setattr(owner, method, call)


def _on_compile(*, src: Any, metadata: Any, times: Any, cache_hit: bool, **_: Any) -> None:
    kernel = name_of(src.fn)
    # A bake finds a kernel by importing its module, which does not define one inside a function.
    can_be_baked = kernel.startswith("vllm.") and "<locals>" not in kernel
    _log(
        "triton_hit" if cache_hit else "triton_compile",
        seconds=times.total / 1e6,
        kernel=kernel,
        parameters=parameters_of(src.fn),
        variant=describe(src, metadata) if can_be_baked else None,
    )


class TimedWorker(RefillingWorker):
    """For `--worker-cls`."""


for _method in PHASES:
    _timed(TimedWorker, _method)
_timed(build, "_build")
_timed(Autotuner, "_bench")
knobs.compilation.listener = _on_compile
