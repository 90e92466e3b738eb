"""What the tests and benchmarks do inside vLLM's worker."""

import collections
import functools
import os
import statistics
from typing import Any

import torch
from vllm.v1.worker.gpu_worker import Worker

from scripts.harness import geometry

_MAX_STATES = 768  # Requests times gated-delta layers whose states are held at once.


class RefillingWorker(Worker):
    """For `--worker-cls`, where no client can call the extension."""

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        _refill(self.model_runner, skewed=False)


def _refill(runner: Any, skewed: bool) -> None:
    drafter = getattr(runner, "speculator", None) or getattr(runner, "drafter", None)
    for owner in filter(None, (drafter, runner)):
        geometry.refill(owner.model, skewed)
    if hasattr(runner, "on_target_weights_replaced"):  # The drafter may hold a copy of the head.
        runner.on_target_weights_replaced()
    torch.cuda.empty_cache()


class Extension:
    model_runner: Any
    vllm_config: Any

    def refill_weights(self, skewed: bool = False) -> None:
        _refill(self.model_runner, skewed)

    def memory_in_use(self) -> int:
        """This process's, unless a container hides its id from the driver: then the card's."""
        from vllm.third_party import pynvml

        pynvml.nvmlInit()
        uuid = torch.cuda.get_device_properties(torch.cuda.current_device()).uuid
        card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        for process in pynvml.nvmlDeviceGetComputeRunningProcesses(card):
            if process.pid == os.getpid() and process.usedGpuMemory:
                return int(process.usedGpuMemory)
        free, total = torch.cuda.mem_get_info()
        return int(total - free)

    def memory_held(self) -> int:
        """The same, once torch has given back the freed blocks that it keeps for reuse."""
        torch.cuda.empty_cache()
        return self.memory_in_use()

    def start_kernel_trace(self) -> None:
        self.kernel_trace = torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CUDA]
        )
        self.kernel_trace.start()

    def finish_kernel_trace(self, steps: int) -> list[tuple[str, float, float]]:
        """One late step's kernels, with their start and end in us, in the order of their ends."""
        torch.cuda.synchronize()
        self.kernel_trace.stop()
        kernels = [
            (event.name, event.time_range.start, event.time_range.end)
            for event in self.kernel_trace.events()
            if event.device_type == torch.autograd.DeviceType.CUDA
        ]
        kernels.sort(key=lambda kernel: kernel[2])
        counts = collections.Counter(name for name, _, _ in kernels)
        once_a_step = min(counts, key=lambda name: abs(counts[name] - steps))
        marks = [i for i, kernel in enumerate(kernels) if kernel[0] == once_a_step]
        origin = kernels[marks[-5]][2]
        step = kernels[marks[-5] + 1 : marks[-4] + 1]
        return [(name, start - origin, end - origin) for name, start, end in step]

    @torch.inference_mode()
    def compare_kernels(self, batches: list[int], timed: bool) -> list[dict[str, Any]]:
        """Each kernel's error beside stock's, and its time when the model's layers run in turn."""
        from vllm.config import set_current_vllm_config
        from vllm.forward_context import set_forward_context
        from vllm.v1.worker.workspace import unlock_workspace

        from scripts.harness.cases import KINDS, linear_case
        from vllm_graft.adapters import linear

        unlock_workspace()  # Stock's experts may never have asked for room.
        torch.cuda.empty_cache()
        modules, rows = dict(self.model_runner.model.named_modules()), []
        with set_current_vllm_config(self.vllm_config), set_forward_context({}, self.vllm_config):
            for kind, (suffix, make_case) in KINDS.items():
                layers = [layer for name, layer in modules.items() if name.endswith(suffix)]
                limit = linear.MAX_TOKENS if make_case is linear_case else max(batches)
                for tokens in (batch for batch in batches if batch <= limit):
                    count = _MAX_STATES // tokens if kind == "gated delta" else len(layers)
                    cases = [make_case(layer, tokens) for layer in layers[:count]]
                    rows.append({"kernel": kind, "tokens": tokens, **_measure(cases, timed)})
                    del cases  # Their states take gigabytes, and so do the next ones.
        return rows


def _call_all(calls: list[Any]) -> list[torch.Tensor]:
    return [call() for call in calls]


def _measure(cases: list[Any], timed: bool) -> dict[str, float]:
    from scripts.harness.inputs import relative_error
    from scripts.harness.timing import graph_microseconds

    reference, figures = torch.cat([case.reference() for case in cases[:3]]), {}
    for side in ("stock", "ours"):
        calls = [getattr(case, side) for case in cases]
        torch.cuda.synchronize()
        figures[f"{side}_error"] = relative_error(torch.cat(_call_all(calls[:3])), reference)
        if timed:
            total = graph_microseconds(functools.partial(_call_all, calls))
            figures[f"{side}_us"] = total / len(calls)
    figures["bytes"] = statistics.fmean(case.least_bytes for case in cases)
    return figures
