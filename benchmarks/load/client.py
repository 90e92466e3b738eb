"""Talks to a server: streamed completions, and its metrics."""

import asyncio
import collections
import math
import os
from dataclasses import dataclass
from typing import Any

import openai
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.load.images import image_message
from benchmarks.load.traffic import Request

_TIMEOUT_SECONDS = 900  # Between two tokens. A queued request waits for all those before it.
_MINUS_INFINITY = -9999.0  # As vLLM sends it.


@dataclass
class Outcome:
    cancelled: bool = False
    tokens: int = 0
    bad_logprobs: int = 0
    error: str | None = None


@dataclass(frozen=True)
class Metrics:
    totals: dict[str, float]
    """Each metric's sum over engines and labels."""
    block_size: int

    def __getitem__(self, name: str) -> float:
        return self.totals.get(f"vllm:{name}", 0)


class Client:
    def __init__(self, url: str) -> None:
        self._root = url.rstrip("/").removesuffix("/v1")
        self._openai = openai.AsyncOpenAI(
            base_url=f"{self._root}/v1",
            api_key=os.environ.get("VLLM_API_KEY") or "none",
            max_retries=0,  # A retry would hide a failure.
            timeout=_TIMEOUT_SECONDS,
            http_client=openai.DefaultAsyncHttpxClient(trust_env=False, follow_redirects=False),
        )

    async def aclose(self) -> None:
        await self._openai.close()

    async def model(self) -> tuple[str, int]:
        """Its name and its context."""
        served = (await self._openai.models.list()).data[0]
        return served.id, served.max_model_len

    async def metrics(self) -> Metrics:
        text = await self._openai.get(f"{self._root}/metrics", cast_to=str)
        totals: dict[str, float] = collections.defaultdict(float)
        block_size = None
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                if sample.labels.get("finished_reason") != "abort":
                    totals[sample.name] += sample.value
                if sample.name == "vllm:cache_config_info":
                    block_size = int(sample.labels["block_size"])
        if block_size is None:
            raise ValueError("the server publishes no engine metrics: drop --disable-log-stats")
        return Metrics(dict(totals), block_size)

    async def send(self, model: str, request: Request) -> Outcome:
        outcome = Outcome()
        try:
            await (self._show if request.image else self._stream)(model, request, outcome)
        except Exception as error:  # The client lets its transport's errors through mid-stream.
            outcome.error = f"{type(error).__name__}: {error}"
        return outcome

    async def _show(self, model: str, request: Request, outcome: Outcome) -> None:
        message = await asyncio.to_thread(image_message, request.image, hash(tuple(request.prompt)))
        answer = await self._openai.chat.completions.create(
            model=model,
            messages=[message],
            max_tokens=request.max_tokens,
            temperature=request.temperature,
            logprobs=True,
            extra_body={"ignore_eos": True},
        )
        tokens = answer.choices[0].logprobs.content
        outcome.tokens = len(tokens)
        outcome.bad_logprobs = sum(not _is_sound(token.logprob, None) for token in tokens)
        if outcome.tokens != request.max_tokens:
            outcome.error = f"an image got {outcome.tokens} of {request.max_tokens} tokens"

    async def _stream(self, model: str, request: Request, outcome: Outcome) -> None:
        stream = await self._openai.completions.create(
            model=model,
            prompt=request.prompt,
            max_tokens=request.max_tokens,
            temperature=request.temperature,
            logprobs=2,
            stream=True,
            extra_body={"ignore_eos": True, "return_tokens_as_token_ids": True},
        )
        reason = None
        async with stream:
            if request.cancel_after == 0:
                outcome.cancelled = True
                return
            async for chunk in stream:
                (choice,) = chunk.choices
                reason, logprobs = choice.finish_reason, choice.logprobs
                outcome.tokens += len(logprobs.token_logprobs)
                steps = zip(logprobs.token_logprobs, logprobs.top_logprobs, strict=True)
                outcome.bad_logprobs += sum(not _is_sound(*step) for step in steps)
                if request.cancel_after and outcome.tokens >= request.cancel_after and not reason:
                    outcome.cancelled = True
                    return
        if (reason, outcome.tokens) != ("length", request.max_tokens):
            outcome.error = f"ended by {reason} at {outcome.tokens} of {request.max_tokens} tokens"


def _is_sound(chosen: Any, top: dict[str, Any] | None) -> bool:
    """JSON has no NaN, so vLLM sends null."""
    values = [chosen, *(top or {}).values()]
    return all(v is not None and math.isfinite(v) for v in values) and chosen > _MINUS_INFINITY
