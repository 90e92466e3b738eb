"""For `--worker-cls`: waits for its turn on the card, makes random weights, and traces steps."""

import importlib.metadata
import json
import os
import signal
import threading
import time
from pathlib import Path
from typing import Any

import psutil
import torch
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.platforms import current_platform

from benchmarks.serve import turns
from benchmarks.serve.trace import Trace
from scripts.harness import geometry

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as Worker
else:
    from vllm.v1.worker.gpu_worker import Worker

_ROUTER_SPREAD = 0.3
_RELEASE_SECONDS = 20
_PACKAGES = ("vllm", "torch", "triton", "flashinfer-python", "transformers", "vllm-graft")


class QueuedWorker(Worker):
    _trace: Trace | None = None

    def init_device(self) -> None:
        folder = Path(os.environ[turns.FOLDER])
        threading.Thread(target=_end_with_benchmark, daemon=True).start()
        (folder / turns.WAITING).touch()
        while not (folder / turns.GO).exists():
            time.sleep(0.05)
        card = {"card": "CPU"} if current_platform.is_cpu() else _free_card(self.local_rank)
        if self.rank == 0:
            (folder / turns.CARD).write_text(json.dumps(card | {"versions": _versions()}))
        super().init_device()

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        """Weights are drawn where a checkpoint's are read, so that every copy that is made of them
        afterwards, such as a drafter's FP8 head, is made from these."""
        DummyModelLoader.load_weights = _draw_weights
        super().load_model(*args, **kwargs)

    def execute_model(self, scheduler_output: Any) -> Any:
        if self._trace:
            self._trace.before_step(scheduler_output)
        return super().execute_model(scheduler_output)

    def start_trace(self) -> None:
        self._trace = Trace(self.device)

    def trace_is_full(self) -> list[bool]:
        """In a list, which vLLM's route leaves as JSON."""
        return [bool(self._trace and self._trace.has_stopped)]

    def finish_trace(self) -> dict[str, Any]:
        trace, self._trace = self._trace, None
        return trace.summary() if trace else {}


def _draw_weights(_loader: Any, model: torch.nn.Module, _config: Any) -> None:
    geometry.refill(model, skewed=True, spread=_ROUTER_SPREAD)


def _end_with_benchmark() -> None:
    """A benchmark that is killed must not leave its servers on the card."""
    while psutil.pid_exists(int(os.environ[turns.OWNER])):
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)  # This server, which has a session of its own.


def _free_card(index: int) -> dict[str, Any]:
    """Waits for the last server's memory, since vLLM sizes its cache by what is free."""
    deadline, before = time.monotonic() + _RELEASE_SECONDS, None
    while True:
        free, total = torch.cuda.mem_get_info(index)
        if (free == before and free > 0.8 * total) or time.monotonic() > deadline:
            name = torch.cuda.get_device_name(index)
            return {"card": name, "card_mib": total >> 20, "taken_mib": (total - free) >> 20}
        before = free
        time.sleep(0.2)


def _versions() -> dict[str, str]:
    found = {
        name: package.version
        for name in reversed(_PACKAGES)
        for package in list(importlib.metadata.distributions(name=name))[:1]
    }
    return dict(sorted(found.items())) | {"cuda": str(torch.version.cuda)}
