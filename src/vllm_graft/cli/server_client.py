"""Fetches a server's account of its processes."""

from __future__ import annotations

import http.client
import ipaddress
import json
import os
import urllib.error
import urllib.request
from contextlib import suppress
from typing import Any
from urllib.parse import SplitResult, urlsplit

from vllm_graft.errors import GraftError, Problem, UsageError, refusal
from vllm_graft.runtime.layout import ROUTE

_TIMEOUT_SECONDS = 30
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


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """The API key is for the address that the user gave."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def ask_server(url: str) -> dict[str, Any]:
    """`url` is the server's root, or the base URL that an OpenAI client is given."""
    parts = _parse(url)
    root = parts.path.rstrip("/").removesuffix(ROUTE).removesuffix("/v1")
    route = parts._replace(path=root + ROUTE, fragment="").geturl()
    request = urllib.request.Request(route, headers=_authorization())
    proxies = urllib.request.ProxyHandler({} if _is_local(parts.hostname or "") else None)
    opener = urllib.request.build_opener(proxies, _NoRedirects)
    try:
        with opener.open(request, timeout=_TIMEOUT_SECONDS) as response:
            found = _json(response.read(_MAX_BYTES))
    except urllib.error.HTTPError as error:
        raise _explain(route, error) from None
    except (OSError, http.client.HTTPException, UnicodeError) as error:
        message = f"cannot reach {route}: {getattr(error, 'reason', error)}"
        raise refusal(message, "check the address, and that the server has started") from None
    if not (_fits(found, _SHAPE) and found["processes"]):
        raise refusal(f"{route} did not answer with a kit's status", "pass --url of a vLLM server")
    return {key: found[key] for key in _SHAPE}


def _parse(url: str) -> SplitResult:
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.username is not None:
            raise UsageError(Problem("--url holds a user name", "put the key in VLLM_API_KEY"))
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts
    message = f"{url!r} is not an http or https address"
    raise UsageError(Problem(message, "pass one such as --url http://localhost:8000"))


def _authorization() -> dict[str, str]:
    key = os.environ.get("VLLM_API_KEY", "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError(Problem("VLLM_API_KEY is not printable ASCII", "set it to the key alone"))
    return {"Authorization": f"Bearer {key}"} if key else {}


def _is_local(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _explain(route: str, error: urllib.error.HTTPError) -> GraftError:
    answered = f"{route} answered {error.code}"
    if error.code in (401, 403):
        return refusal(f"{answered}: the API key is missing or wrong", "set VLLM_API_KEY to it")
    if error.code == 404:
        hint = "run `graft apply` where it is installed, and start it again"
        return refusal(f"{answered}: this server runs no kit", hint)
    if location := error.headers.get("Location"):
        return refusal(f"{answered}, a redirect to {location}", "pass --url with the final address")
    body = _json(error.read(_MAX_BYTES))
    cause = body["error"] if _fits(body, {"error": str}) else error.reason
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
