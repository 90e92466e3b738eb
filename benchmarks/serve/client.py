"""Sends users' requests, and times what comes back."""

import asyncio
import collections
import itertools
import json
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import numpy
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.serve.traffic import SAMPLING, Request, Users

_SILENCE_SECONDS = 240  # Long enough for a kernel to compile.
_EVENT_END = b"\n\n"


class RowError(Exception):
    """The server answered wrongly, so that the row has no figures."""


@dataclass
class Stream:
    """One request. Its bytes are parsed after the row, which leaves the client little to do."""

    request: Request
    sent: float = 0.0
    pieces: list[tuple[float, bytes]] = field(default_factory=list)

    def chunks(self) -> list[tuple[float, str]]:
        """When each step's tokens came, and their text, which may be empty."""
        chunks, usage, rest = [], {}, b""
        for arrival, piece in self.pieces:
            *events, rest = (rest + piece).split(_EVENT_END)
            for event in events:
                if not event.startswith(b"data: {"):
                    continue
                message = json.loads(event.removeprefix(b"data: "))
                if "error" in message:
                    raise RowError(f"a request failed: {message['error']}")
                chunks += [(arrival, choice["text"]) for choice in message["choices"]]
                usage = message.get("usage") or usage
        if (tokens := usage.get("completion_tokens")) != self.request.max_tokens:
            raise RowError(f"a request for {self.request.max_tokens} tokens got {tokens}")
        return chunks


class Client:
    """Make it inside an event loop."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._session = aiohttp.ClientSession(
            url,
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_read=_SILENCE_SECONDS),
            headers={"Content-Type": "application/json"},
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def post(self, path: str, **body: Any) -> Any:
        async with self._session.post(path, json=body) as response:
            await _require_success(response)
            return await response.json()

    async def context(self) -> int:
        async with self._session.get("/v1/models", raise_for_status=True) as response:
            return (await response.json())["data"][0]["max_model_len"]

    async def graft(self) -> dict[str, Any] | None:
        """None from a vLLM with no kit."""
        async with self._session.get("/v1/graft") as response:
            if response.status == 404:
                return None
            await _require_success(response)
            return await response.json()

    async def metrics(self) -> tuple[dict[str, float], dict[str, str]]:
        """Each metric's sum over its labels, and the cache's settings."""
        async with self._session.get("/metrics") as response:
            await _require_success(response)
            families = text_string_to_metric_families(await response.text())
        totals, cache = collections.defaultdict(float), {}
        for sample in (sample for family in families for sample in family.samples):
            totals[sample.name.removeprefix("vllm:")] += sample.value
            if sample.name == "vllm:cache_config_info":
                cache = sample.labels
        return totals, cache

    async def call_worker(self, method: str) -> Any:
        return (await self.post("/collective_rpc", method=method))["results"][0]

    async def empty_prefix_cache(self) -> None:
        """vLLM refuses while a request still holds a block."""
        for _ in range(100):
            if (await self.post("/reset_prefix_cache"))["success"]:
                return
            await asyncio.sleep(0.1)
        raise RowError("the server still holds cache blocks, 10 s after its last request")

    async def send(
        self, users: Users, after_each: Callable[[], Awaitable[None]] | None = None
    ) -> list[Stream]:
        async def send_in_turn(requests: list[tuple[Stream, bytes]]) -> None:
            for stream, body in requests:
                await self._stream(stream, body)
                if after_each:
                    await after_each()

        prepared = [[(Stream(request), _body(request)) for request in user] for user in users]
        tasks = [asyncio.ensure_future(send_in_turn(user)) for user in prepared]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        return [stream for user in prepared for stream, _ in user]

    async def _stream(self, stream: Stream, body: bytes) -> None:
        stream.sent = time.perf_counter()
        async with self._session.post("/v1/completions", data=body) as response:
            await _require_success(response)
            async for piece in response.content.iter_any():
                stream.pieces.append((time.perf_counter(), piece))


def _body(request: Request) -> bytes:
    """It asks for neither ids nor log-probabilities, which take a slower way through the server."""
    fields = {"prompt": request.prompt, "max_tokens": request.max_tokens, "ignore_eos": True}
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    return json.dumps(fields | streaming | SAMPLING).encode()


async def _require_success(response: aiohttp.ClientResponse) -> None:
    if not response.ok:
        raise RowError(f"{response.url.path} answered {response.status}: {await response.text()}")


def figures(streams: list[Stream]) -> dict[str, Any]:
    """Tokens that come together, as accepted drafts do, count as one arrival."""
    chunks = [stream.chunks() for stream in streams]
    texts = collections.Counter(text for each in chunks for _, text in each if text)
    if texts.total() >= 16 and max(texts.values()) > texts.total() / 2:
        raise RowError(f"most tokens are {texts.most_common(1)[0][0]!r}, as happens after a NaN")
    seconds = max(each[-1][0] for each in chunks) - min(stream.sent for stream in streams)
    tokens = sum(stream.request.max_tokens for stream in streams)
    firsts = [each[0][0] - stream.sent for stream, each in zip(streams, chunks, strict=True)]
    gaps = [b - a for each in chunks for (a, _), (b, _) in itertools.pairwise(each)]
    return {
        "requests": len(streams),
        "prompt_tokens": sum(len(stream.request.prompt) for stream in streams),
        "output_tokens": tokens,
        "seconds": round(seconds, 3),
        "tokens_per_second": round(tokens / seconds, 2),
        "first_token_ms": _percentiles(firsts),
        "between_tokens_ms": _percentiles(gaps) if gaps else None,
    }


def _percentiles(seconds: list[float]) -> dict[str, float]:
    median, p99, most = (1000 * numpy.percentile(seconds, [50, 99, 100])).round(2).tolist()
    return {"median": median, "p99": p99, "max": most}
