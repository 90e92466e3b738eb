"""A profile of a worker's next steps: where the device's time goes, and how long it is idle."""

import collections
from collections.abc import Iterable
from typing import Any

import torch

from benchmarks.report import kernel_name

STEPS = 120
_MARK = "spin_kernel"  # What torch.cuda._sleep launches.

Event = tuple[str, int, int]
"""A kernel's name, and its start and end in ns."""


class Trace:
    """On a GPU it records the device alone, as recording the host would slow the host."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._steps: list[tuple[bool, int]] = []
        self.has_stopped = False
        activities = torch.profiler.ProfilerActivity
        self._profile = torch.profiler.profile(
            activities=[activities.CUDA if self._on_gpu else activities.CPU]
        )
        self._profile.start()

    def before_step(self, scheduled: Any) -> None:
        if self.has_stopped or not scheduled.total_num_scheduled_tokens:
            return
        if len(self._steps) == STEPS:
            self._stop()
            return
        drafts = scheduled.scheduled_spec_decode_tokens
        has_prompts = bool(scheduled.scheduled_new_reqs) or any(
            tokens > 1 + len(drafts.get(request, ()))
            for request, tokens in scheduled.num_scheduled_tokens.items()
        )
        self._steps.append((has_prompts, scheduled.total_num_scheduled_tokens))
        if self._on_gpu:
            torch.cuda._sleep(1)
        else:
            with torch.profiler.record_function(_MARK):
                pass

    def _stop(self) -> None:
        if not self.has_stopped:
            if self._on_gpu:
                torch.cuda.synchronize()
            self._profile.stop()
            self.has_stopped = True

    def summary(self) -> dict[str, Any]:
        self._stop()
        devices = torch.autograd.DeviceType
        events = [
            (event.name(), event.start_ns(), event.start_ns() + event.duration_ns())
            for event in self._profile.profiler.kineto_results.events()
            if event.device_type() == (devices.CUDA if self._on_gpu else devices.CPU)
        ]
        return summarise(events, self._steps)


def summarise(events: Iterable[Event], steps: list[tuple[bool, int]]) -> dict[str, Any]:
    """The mean step of each kind. `steps` says whether each had prompts, and how many tokens.

    Kernels overlap, so each is charged only for the time by which it outlasts all before it.
    """
    timelines: list[list[Event]] = [[]]
    for event in sorted(events, key=lambda event: event[1]):
        if _MARK in event[0]:
            timelines.append([])
        timelines[-1].append(event)
    # The profiler may miss the first marks, but not the last, which it waits for.
    pairs = list(zip(reversed(timelines[1:]), reversed(steps), strict=False))[::-1]
    kinds: dict[str, collections.Counter[Any]] = collections.defaultdict(collections.Counter)
    busy_until = pairs[0][0][0][1] if pairs else 0
    for timeline, (has_prompts, tokens) in pairs:
        totals = kinds["with prompts" if has_prompts else "decode"]
        totals.update(steps=1, tokens=tokens)
        for name, start, end in timeline:
            totals["idle_before" if _MARK in name else "idle_within"] += max(0, start - busy_until)
            if _MARK not in name:
                totals["busy", name] += max(0, end - max(start, busy_until))
                totals["launches", name] += 1
            busy_until = max(busy_until, end)
    return {kind: _mean_step(totals) for kind, totals in sorted(kinds.items())}


def _mean_step(totals: collections.Counter[Any]) -> dict[str, Any]:
    steps, kernels = totals["steps"], collections.defaultdict(lambda: [0.0, 0.0])
    for key in totals:
        if key[0] == "busy":
            kernel = kernels[kernel_name(key[1])]
            kernel[0] += totals["launches", key[1]] / steps
            kernel[1] += totals[key] / steps / 1000
    largest = sorted(kernels.items(), key=lambda item: -item[1][1])
    return {
        "steps": steps,
        "tokens": round(totals["tokens"] / steps, 1),
        "busy_us": round(sum(us for _, us in kernels.values()), 1),
        "idle_before_us": round(totals["idle_before"] / steps / 1000, 1),
        "idle_within_us": round(totals["idle_within"] / steps / 1000, 1),
        "kernels": [[name, round(count, 1), round(us, 1)] for name, (count, us) in largest],
    }
