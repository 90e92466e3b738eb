"""Sends the rounds of a run, and measures the server between them."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping

import openai
import psutil

from benchmarks.load.client import Client, Metrics, Outcome
from benchmarks.load.report import Report
from benchmarks.load.traffic import ROUNDS, Load, Traffic, Wave

Gauges = Mapping[str, Callable[[], float]]
"""Each kind of memory, and the function that gives its size in bytes."""

_DRAIN_SECONDS = 60
_HELD = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")


def resident_bytes(pid: int) -> int:
    """Of a process and all its descendants."""
    root = psutil.Process(pid)
    return sum(process.memory_info().rss for process in (root, *root.children(recursive=True)))


def drive(url: str, load: Load, gauges: Gauges) -> Report:
    """With no gauges, memory is the front end's alone, as its metrics give it."""
    return asyncio.run(drive_async(url, load, gauges))


async def drive_async(url: str, load: Load, gauges: Gauges) -> Report:
    async with contextlib.aclosing(Client(url)) as client:
        return await _Run(client, gauges).all_rounds(load)


class _Run:
    def __init__(self, client: Client, gauges: Gauges) -> None:
        self._client, self._gauges, self._report = client, gauges, Report()
        self._running: set[int] = set()
        self._lengths: set[int] = set()

    async def all_rounds(self, load: Load) -> Report:
        report, start = self._report, time.monotonic()
        self._model, context = await self._client.model()
        before = await self._client.metrics()
        traffic = Traffic(load, before.block_size, context)
        watcher = asyncio.create_task(self._watch())
        try:
            for index in range(ROUNDS):
                for wave in traffic.round(index):
                    await self._send(wave)
                self._measure(before, await self._drain())
        except (openai.APIError, psutil.Error, OSError) as error:
            report.stopped_because = f"the run stopped in round {index + 1}: {error}"
        finally:
            watcher.cancel()
        report.running_at_once = sorted(self._running - {0})
        report.prompt_lengths = (min(self._lengths), max(self._lengths))
        report.seconds = time.monotonic() - start
        return report

    async def _send(self, wave: Wave) -> None:
        width, requests = wave
        self._lengths.update(len(request.prompt) for request in requests if not request.image)
        self._report.image_sides += [request.image for request in requests if request.image]
        queue = iter(requests)

        async def user() -> None:
            for request in queue:
                self._count(await self._client.send(self._model, request))

        await asyncio.gather(*(user() for _ in range(width)))

    def _count(self, outcome: Outcome) -> None:
        report = self._report
        report.tokens += outcome.tokens
        report.bad_logprobs += outcome.bad_logprobs
        if outcome.error:
            report.errors.append(outcome.error)
        elif outcome.cancelled:
            report.cancelled += 1
        else:
            report.completed += 1

    async def _watch(self) -> None:
        while True:
            with contextlib.suppress(openai.APIError):  # The requests will say so.
                self._running.add(int((await self._client.metrics())["num_requests_running"]))
            await asyncio.sleep(0.5)

    async def _drain(self) -> Metrics:
        deadline = time.monotonic() + _DRAIN_SECONDS
        while True:
            await asyncio.sleep(0.5)
            metrics = await self._client.metrics()
            held = {name: metrics[name] for name in _HELD if metrics[name]}
            if not held:
                return metrics
            if time.monotonic() > deadline:
                raise TimeoutError(f"{_DRAIN_SECONDS} s after its last request, it has {held}")

    def _measure(self, before: Metrics, now: Metrics) -> None:
        def rise(name: str) -> int:
            return int(now[name] - before[name])

        report = self._report
        report.preemptions = rise("num_preemptions_total")
        report.prefix_cache_hits = rise("prefix_cache_hits_total")
        report.draft_tokens = rise("spec_decode_num_draft_tokens_total")
        report.cancelled_but_finished = rise("request_success_total") - report.completed
        sizes = {name: gauge() for name, gauge in self._gauges.items()}
        if not sizes and (front_end := now.totals.get("process_resident_memory_bytes")):
            sizes["front end"] = front_end
        for name, size in sizes.items():
            report.memory_mib.setdefault(name, []).append(size / 2**20)
