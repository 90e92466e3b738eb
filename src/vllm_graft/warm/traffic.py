"""The requests that make a started server compile what it has left for later."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from vllm_graft.http_client import OwnServer, request

# Triton compiles apart for a count of 1, for multiples of 16 and for the others.
_PROMPT_TOKENS = (1, 7, 16, 100, 256, 1000, 4096, 20_000)
_NEW_TOKENS = 8
_MOST_BYTES = 2**30
# Greedy, and the model's own defaults. vLLM's JIT warm-up covers the other ways to sample.
_SAMPLING: tuple[dict[str, Any], ...] = ({"temperature": 0}, {})


class Refused(Exception):
    """The server answered with an error."""


class Asker(Protocol):
    def ask(self, route: str, body: Any = None) -> Any: ...


@dataclass(frozen=True)
class Client:
    socket_file: Path
    key: str

    def ask(self, route: str, body: Any = None) -> Any:
        reply = request(
            f"http://localhost{route}",
            {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"},
            _MOST_BYTES,
            posted=json.dumps(body).encode() if body else None,
            own=OwnServer(None, str(self.socket_file)),
        )
        if reply.status != 200:
            raise Refused(f"{route} answered {reply.status}: {reply.body.decode(errors='replace')}")
        return json.loads(reply.body)


def exercise(client: Asker) -> None:
    """Each request alone, then all at once: mixed batches, and prefixes that are cached."""
    room = client.ask("/v1/models")["data"][0]["max_model_len"] - _NEW_TOKENS
    requests = [
        {"prompt": [40 + (length + i) % 50 for i in range(length)], "max_tokens": _NEW_TOKENS}
        | sampling
        for length in sorted({min(length, room) for length in _PROMPT_TOKENS})
        for sampling in _SAMPLING
    ]
    for at_once in (1, len(requests)):
        with ThreadPoolExecutor(at_once) as pool:
            list(pool.map(lambda body: client.ask("/v1/completions", body), requests))
