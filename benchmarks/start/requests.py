"""What a recording asks of a started server, so that it compiles what it has left for later."""

import base64
import io
import json
import urllib.error
import urllib.request
from dataclasses import dataclass
from typing import Any

from PIL import Image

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
    for size in [(256, 256), (640, 416)] if with_images else []:
        content = [{"type": "image_url", "image_url": {"url": _image(size)}}]
        messages = [{"role": "user", "content": content}]
        client.ask("/v1/chat/completions", {"messages": messages, "max_tokens": 8})


def _image(size: tuple[int, int]) -> str:
    Image.new("RGB", size).save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
