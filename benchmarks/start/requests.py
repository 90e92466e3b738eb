"""What a recording asks of a started server, so that it compiles what it has left for later."""

import json
import urllib.error
import urllib.request
from dataclasses import dataclass
from typing import Any

from benchmarks.load.images import image_message
from vllm_graft.warm.traffic import Refused, exercise

_NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
_WAYS: tuple[dict[str, Any], ...] = (
    {"structured_outputs": {"json": _SCHEMA}},
    {"logprobs": 5},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "presence_penalty": 1.5},
    {"temperature": 0.7, "seed": 1},
)


@dataclass(frozen=True)
class _Client:
    url: str

    def ask(self, route: str, body: Any = None) -> Any:
        content = body and json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + route, content, {"Content-Type": "application/json"}
        )
        try:
            with _NO_PROXY.open(request, timeout=600) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise Refused(f"{route} answered {error.code}: {error.read().decode()}") from None


def send_all(url: str, with_images: bool) -> None:
    client = _Client(url)
    exercise(client)
    for way in _WAYS:
        client.ask("/v1/completions", {"prompt": "Hello", "max_tokens": 8} | way)
    for side in (256, 672) if with_images else ():
        client.ask("/v1/chat/completions", {"messages": [image_message(side, 0)], "max_tokens": 8})
