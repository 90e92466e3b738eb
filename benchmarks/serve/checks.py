"""Rows that ask whether a server is right. Each returns what it saw, and a list of `faults`."""

import asyncio
import dataclasses
import json
import math
from typing import Any

import jsonschema

from benchmarks.load.driver import drive_async
from benchmarks.load.images import image_message
from benchmarks.load.traffic import MIN_REQUESTS, Load
from benchmarks.serve.cached import cached
from benchmarks.serve.client import Client
from benchmarks.serve.server import QueuedServer
from benchmarks.serve.traffic import SAMPLING, Traffic

# Every value is bounded, so that random weights finish it too.
_SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green", "blue"]}, "is_bright": {"type": "boolean"}},
    "required": ["colour", "is_bright"],
    "additionalProperties": False,
}
_SCHEMA_TOKENS = 800  # The grammar allows white space between any two parts.
_IMAGE_SIDE, _PIXELS_A_TOKEN = 448, 32 * 32
_QUESTION = {"role": "user", "content": "Name a colour, and say whether it is bright."}


async def answers(client: Client, server: QueuedServer, traffic: Traffic) -> dict[str, Any]:
    """An image, a JSON schema, and sampled requests."""
    found: dict[str, Any] = {}
    faults = await _images(client, found) + await _sampling(client, found)
    # Synthetic acceptance takes drafts that the grammar forbids.
    if not any(flag.endswith("=synthetic") for flag in server.side.flags):
        faults += await _schema(client, found)
    return found | {"faults": faults}


async def _chat(client: Client, message: dict[str, Any], **fields: Any) -> dict[str, Any]:
    return await client.post("/v1/chat/completions", messages=[message], **fields)


async def _images(client: Client, found: dict[str, Any]) -> list[str]:
    greedy = {"temperature": 0, "max_tokens": 4, "ignore_eos": True, "logprobs": True}
    one, other = [await _chat(client, image_message(_IMAGE_SIDE, n), **greedy) for n in (1, 2)]
    logprobs = [
        [token["logprob"] for token in answer["choices"][0]["logprobs"]["content"]]
        for answer in (one, other)
    ]
    found["image_prompt_tokens"] = one["usage"]["prompt_tokens"]
    return _faults(
        {
            "the image took too few tokens": found["image_prompt_tokens"]
            < _IMAGE_SIDE**2 // _PIXELS_A_TOKEN,
            "an image gave NaN": not all(
                p is not None and math.isfinite(p) for each in logprobs for p in each
            ),
            "two images got the very same answer": logprobs[0] == logprobs[1],
        }
    )


async def _sampling(client: Client, found: dict[str, Any]) -> list[str]:
    async def tokens(**fields: Any) -> tuple[int, ...]:
        fields |= {"max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
        return tuple((await _chat(client, _QUESTION, **fields))["choices"][0]["token_ids"])

    # Half take the model's own defaults.
    free = await asyncio.gather(*(tokens(**fields) for fields in [{}, SAMPLING] * 2))
    # A salt keeps the second from the prefix cache, whose rounding differs.
    seeded = [await tokens(seed=7, cache_salt=salt, **SAMPLING) for salt in ("one", "other")]
    found["different_samples"] = f"{len(set(free))} of {len(free)}"
    return _faults(
        {
            "a sampled request has the wrong length": any(len(each) != 8 for each in free),
            "requests without a seed got the same tokens": len(set(free)) == 1,
            "a seed did not repeat": seeded[0] != seeded[1],
        }
    )


async def _schema(client: Client, found: dict[str, Any]) -> list[str]:
    form = {"type": "json_schema", "json_schema": {"name": "colour", "schema": _SCHEMA}}
    answer = await _chat(client, _QUESTION, response_format=form, max_tokens=_SCHEMA_TOKENS)
    text = answer["choices"][0]["message"]["content"]
    try:
        found["schema_answer"] = json.loads(text)
        jsonschema.validate(found["schema_answer"], _SCHEMA)
    except (ValueError, jsonschema.ValidationError):
        return [f"the answer {text[:200]!r} does not follow the schema"]
    return []


def _faults(conditions: dict[str, bool]) -> list[str]:
    return [fault for fault, holds in conditions.items() if holds]


async def load(client: Client, server: QueuedServer, traffic: Traffic) -> dict[str, Any]:
    """The load run, on a cache that fills the card. So nothing need be preempted, and the front
    end's cache of images may grow."""
    shrink = traffic.shrink
    sizes = Load(
        requests=max(MIN_REQUESTS, 2000 // shrink),
        concurrency=max(4, 64 // shrink),
        max_prompt=8192 // shrink,
        max_output=max(2, 24 // shrink),
        vocabulary=traffic.vocabulary,
        max_image=max(256, 4096 // shrink),
    )
    report = await drive_async(client.url, sizes, {})
    return dataclasses.asdict(report) | {"errors": report.errors[:3], "faults": report.failures()}


CHECKS = {check.__name__: check for check in (answers, cached, load)}
