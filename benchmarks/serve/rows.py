"""Warms a server up, and times or traces a row on it."""

import asyncio
import math
import random
import time
from typing import Any

from benchmarks.serve.client import Client, RowError, figures
from benchmarks.serve.server import QueuedServer
from benchmarks.serve.traffic import Row, Traffic

_ATTEMPTS = 2
_PROBES = 16


async def warm_up(client: Client, traffic: Traffic, names: list[str]) -> None:
    for users in traffic.warm_up(names, await client.context()):
        for stream in await client.send(users):
            stream.chunks()


async def probe(client: Client, traffic: Traffic) -> dict[str, int]:
    """Random weights can make every token's activations alike, or NaN. All tokens then go to the
    same experts, which is fast, and different prompts get the same next token."""
    draw = random.Random("probe")
    prompts = [draw.choices(range(traffic.vocabulary), k=24) for _ in range(_PROBES)]
    greedy = {"temperature": 0, "max_tokens": 2, "ignore_eos": True}
    answer = await client.post(
        "/v1/completions", prompt=prompts, logprobs=0, return_token_ids=True, **greedy
    )
    logprobs = [p for choice in answer["choices"] for p in choice["logprobs"]["token_logprobs"]]
    if not all(p is not None and math.isfinite(p) for p in logprobs):
        raise RowError("the model gives NaN, so its times would mislead")
    distinct = len({choice["token_ids"][-1] for choice in answer["choices"]})
    if distinct <= _PROBES / 2:
        raise RowError(f"{_PROBES} prompts got only {distinct} different tokens, so times mislead")
    return {"prompts": _PROBES, "different_tokens": distinct}


async def measure(client: Client, server: QueuedServer, row: Row) -> dict[str, Any]:
    """Runs it again if a kernel compiled meanwhile."""
    for attempt in range(1, _ATTEMPTS + 1):
        await _prepare(client, row)
        compiles, (before, _) = server.compiles(), await client.metrics()
        cpu, start = time.thread_time(), time.perf_counter()
        streams = await client.send(row.users)
        load = (time.thread_time() - cpu) / (time.perf_counter() - start)
        result = figures(streams) | {"client_load": round(load, 2), "attempts": attempt}
        result["compiled"] = server.compiles() != compiles
        if not result["compiled"]:
            break
    after, _ = await client.metrics()

    def rise(name: str) -> int:
        return int(after[f"{name}_total"] - before[f"{name}_total"])

    result |= {"cached_tokens": rise("prefix_cache_hits"), "preemptions": rise("num_preemptions")}
    if drafted := rise("spec_decode_num_drafts"):
        result["tokens_a_step"] = round(1 + rise("spec_decode_num_accepted_tokens") / drafted, 2)
    return result


async def trace(client: Client, row: Row) -> dict[str, Any]:
    """Starts when the first request ends, once the opening burst of prompts is over."""
    await _prepare(client, row)
    started = False

    async def start() -> None:
        nonlocal started
        if not started:
            started = True
            await client.call_worker("start_trace")

    if len(row.users[0]) == 1:
        await start()
    sending = asyncio.ensure_future(client.send(row.users, start))
    try:
        while not sending.done() and not (await client.call_worker("trace_is_full"))[0]:
            await asyncio.wait([sending], timeout=1)
        if sending.done():
            sending.result()
    finally:
        sending.cancel()
    if summary := await client.call_worker("finish_trace"):
        return summary
    raise RowError("the profiler recorded no step")


async def _prepare(client: Client, row: Row) -> None:
    await client.empty_prefix_cache()
    await client.send(row.primers)
