"""Fetches a server's account of its processes."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from http.client import responses
from typing import Any
from urllib.parse import SplitResult, urlsplit

from vllm_graft.errors import GraftError, Problem, UsageError, refusal
from vllm_graft.http_client import Reply, TooLarge, Unreachable, is_address, request
from vllm_graft.runtime.layout import ROUTE

_MAX_BYTES = 16 << 20
_SHAPE = {
    "digest": str,
    "release": str,
    "changes": [str],
    "processes": [
        {
            "role": str,
            "engine": int | None,
            "rank": int | None,
            "host": str,
            "pid": int,
            "digest": str,
            "kernels": [{"kernel": str, "in_use": bool, "detail": str}],
        }
    ],
}
# A server that an earlier version of graft patched leaves these out.
_LATER = {"kits": [{"name": str, "changes": [str]}], "neighbours": [{"name": str, "version": str}]}


def ask_server(url: str) -> dict[str, Any]:
    """`url` is the server's root, or the base URL that an OpenAI client is given."""
    parts = _parse(url)
    root = parts.path.rstrip("/").removesuffix(ROUTE).removesuffix("/v1")
    route = parts._replace(path=root + ROUTE, fragment="").geturl()
    try:
        # A redirect is not followed: the API key is for the address that the user gave.
        reply = request(route, _authorization(), _MAX_BYTES)
        if reply.status != 200:
            raise _explain(route, reply)
        found = _json(reply.body)
    except TooLarge:
        found = None
    except Unreachable as error:
        hint = error.remedy or "check the address, and that the server has started"
        raise refusal(f"cannot reach {route}: {error}", hint) from None
    if not (_fits(found, _SHAPE) and found["processes"]):
        raise refusal(f"{route} did not answer with a kit's status", "pass --url of a vLLM server")
    later = {key: found[key] for key, shape in _LATER.items() if _fits(found.get(key), shape)}
    return {key: found[key] for key in _SHAPE} | later


def _parse(url: str) -> SplitResult:
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.username is not None:
            raise UsageError(Problem("--url holds a user name", "put the key in VLLM_API_KEY"))
        if is_address(url):
            return parts
    message = f"{url!r} is not an http or https address"
    raise UsageError(Problem(message, "pass one such as --url http://localhost:8000"))


def _authorization() -> dict[str, str]:
    key = os.environ.get("VLLM_API_KEY", "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError(Problem("VLLM_API_KEY is not printable ASCII", "set it to the key alone"))
    return {"Authorization": f"Bearer {key}"} if key else {}


def _explain(route: str, reply: Reply) -> GraftError:
    answered = f"{route} answered {reply.status}"
    if reply.status in (401, 403):
        return refusal(f"{answered}: the API key is missing or wrong", "set VLLM_API_KEY to it")
    if reply.status == 404:
        hint = "run `graft apply` where it is installed, and start it again"
        return refusal(f"{answered}: this server runs no kit", hint)
    if location := reply.headers.get("Location"):
        return refusal(f"{answered}, a redirect to {location}", "pass --url with the final address")
    body = _json(reply.body)
    cause = body["error"] if _fits(body, {"error": str}) else responses.get(reply.status, "")
    return refusal(f"{answered}: {cause}", "see the server's log")


def _json(body: bytes) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(body)
    return None


def _fits(value: Any, shape: Any) -> bool:
    if isinstance(shape, dict):
        fields = shape.items()
        return isinstance(value, dict) and all(k in value and _fits(value[k], s) for k, s in fields)
    if isinstance(shape, list):
        return isinstance(value, list) and all(_fits(item, shape[0]) for item in value)
    return isinstance(value, shape)
