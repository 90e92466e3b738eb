"""Whether a prompt that resumes, from the prefix cache or preemption, gets what a cold one does.

A gap is the mean distance of some log-probabilities from those of a cold prompt. Rounding makes
one too, so each is set beside two yardsticks: the gap between decoding a token and reading it in a
prompt, which is rounding, and the gap of a prompt whose cached part is replaced, which is wrong.
"""

import asyncio
import random
import statistics
import uuid
from typing import Any

from benchmarks.serve.client import Client
from benchmarks.serve.server import QueuedServer
from benchmarks.serve.traffic import Traffic

_SAMPLES, _WATCHED, _DECODED = 6, 64, 8
_TAIL = 8  # Tokens past a block's end. The fewer, the more the answer depends on what was cached.
_PREEMPTED_TOKENS = 600
# A front end that formats log-probabilities more slowly than they come answers nothing else until
# the requests have ended, and then there is nothing left to preempt.
_WATCHED_UNDER_WAY = 10


class _Asker:
    def __init__(self, client: Client, traffic: Traffic) -> None:
        self.client, self._vocabulary = client, traffic.vocabulary
        self._draw = random.Random("cached")
        self._watched = self._draw.sample(range(traffic.vocabulary), _WATCHED)

    def tokens(self, count: int) -> list[int]:
        return self._draw.choices(range(self._vocabulary), k=count)

    async def count(self, metric: str) -> int:
        return int((await self.client.metrics())[0][metric])

    async def ask(
        self, prompt: list[int], salt: str | None = None, tokens: int = 1, count: int = _WATCHED
    ) -> tuple[list[int], list[float]]:
        """All that came before the last token, and the watched log-probabilities there. Only
        requests with the same salt share the cache, so one with none is cold."""
        watched = self._watched[:count]
        answer = await self.client.post(
            "/v1/completions",
            prompt=prompt,
            max_tokens=tokens,
            cache_salt=salt or uuid.uuid4().hex,
            logprobs=count,
            logprob_token_ids=watched,
            temperature=0,
            ignore_eos=True,
            return_token_ids=True,
            return_tokens_as_token_ids=True,
        )
        (choice,) = answer["choices"]
        last = choice["logprobs"]["top_logprobs"][-1]
        return prompt + choice["token_ids"][:-1], [last[f"token_id:{t}"] for t in watched]

    async def gap(self, prompt: list[int], logprobs: list[float]) -> float:
        return _distance((await self.ask(prompt, count=len(logprobs)))[1], logprobs)

    async def resume(self, prompt: list[int], salt: str) -> dict[str, float]:
        before = await self.count("prefix_cache_hits_total")
        _, warm = await self.ask(prompt, salt)
        hits = await self.count("prefix_cache_hits_total") - before
        _, cold = await self.ask(prompt)
        _, wrong = await self.ask(self.tokens(hits) + prompt[hits:])
        return {"tokens": hits, "gap": _distance(cold, warm), "wrong": _distance(cold, wrong)}

    async def preempt(self, prompts: list[list[int]], tokens: int) -> dict[str, float]:
        """Emptying the cache under running requests preempts them."""
        before, made = [
            await self.count(f"{n}_total") for n in ("num_preemptions", "generation_tokens")
        ]
        asking = asyncio.gather(
            *(self.ask(prompt, None, tokens, _WATCHED_UNDER_WAY) for prompt in prompts)
        )
        under_way = made + len(prompts) * max(8, tokens // 16)
        while not asking.done() and await self.count("generation_tokens_total") < under_way:
            await asyncio.sleep(0.01)
        await self.client.post("/reset_prefix_cache?reset_running_requests=true")
        gaps = [await self.gap(*answer) for answer in await asking]
        preemptions = await self.count("num_preemptions_total") - before
        return {"requests": preemptions, "gap": round(statistics.fmean(gaps), 4)}


def _distance(one: list[float], other: list[float]) -> float:
    return statistics.fmean(abs(a - b) for a, b in zip(one, other, strict=True))


async def cached(client: Client, server: QueuedServer, traffic: Traffic) -> dict[str, Any]:
    asker, block = _Asker(client, traffic), int((await client.metrics())[1]["block_size"])
    samples = max(2, _SAMPLES // traffic.shrink)
    prompts = [asker.tokens(2 * block + _TAIL + sample) for sample in range(samples)]
    rounding, cases = [], {"repeat": [], "next turn": []}
    for prompt in prompts:
        salt = uuid.uuid4().hex
        history, decoded = await asker.ask(prompt, salt, _DECODED)
        rounding.append(await asker.gap(history, decoded))
        cases["repeat"].append(await asker.resume(prompt, salt))
        cases["next turn"].append(await asker.resume(history + asker.tokens(_TAIL), salt))
    found = {
        case: {name: round(statistics.fmean(s[name] for s in seen), 4) for name in seen[0]}
        for case, seen in cases.items()
    }
    found["preemption"] = await asker.preempt(prompts, max(16, _PREEMPTED_TOKENS // traffic.shrink))
    noise = round(statistics.fmean(rounding), 4)
    return found | {"rounding": noise, "faults": judge(found, noise)}


def judge(cases: dict[str, dict[str, float]], rounding: float) -> list[str]:
    faults = []
    for name, case in cases.items():
        if not case.get("tokens", case.get("requests")):
            faults.append(f"{name}: nothing was resumed, so nothing is shown")
        elif not case["gap"] <= 2 * rounding + 0.001:
            faults.append(f"{name}: the gap is {case['gap']:.4f}, and rounding's {rounding:.4f}")
    return faults
