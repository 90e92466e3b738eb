"""What a recording asks of a started server, so that it compiles what it has left for later."""

from typing import Any

from benchmarks.load.images import image_message
from vllm_graft.warm.traffic import Asker, exercise

_SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
_WAYS: tuple[dict[str, Any], ...] = (
    {"structured_outputs": {"json": _SCHEMA}},
    {"logprobs": 5},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "presence_penalty": 1.5},
    {"temperature": 0.7, "seed": 1},
)


def send_all(client: Asker, with_images: bool) -> None:
    exercise(client)
    for way in _WAYS:
        client.ask("/v1/completions", {"prompt": "Hello", "max_tokens": 8} | way)
    for side in (256, 672) if with_images else ():
        client.ask("/v1/chat/completions", {"messages": [image_message(side, 0)], "max_tokens": 8})
