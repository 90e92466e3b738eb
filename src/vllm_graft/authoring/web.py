"""Downloads a diff over HTTP."""

from __future__ import annotations

import http.client
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.message import Message
from urllib.parse import urljoin, urlsplit

from vllm_graft.errors import Problem, UsageError, refusal
from vllm_graft.kit.limits import MAX_BYTES

Progress = Callable[[int, int | None], None]
"""Told the bytes so far, and their total if the server gives it."""

BY_HAND = "save the diff to a file, then run `graft add FILE`"

_TIMEOUT_SECONDS = 30
_MAX_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)
_LOCAL_HOSTS = ("localhost", "127.0.0.1", "::1")


@dataclass(frozen=True)
class Reply:
    status: int
    headers: Message
    body: bytes


class _EveryReply(urllib.request.HTTPErrorProcessor):
    """Hands back errors and redirects as they are."""

    def http_response(
        self, request: urllib.request.Request, response: http.client.HTTPResponse
    ) -> http.client.HTTPResponse:
        return response

    https_response = http_response


def get(url: str, progress: Progress, accept: str = "*/*", token: str | None = None) -> Reply:
    """Follow redirects to the last reply. `token` goes only to the server that `url` names."""
    if not _is_address(url):
        message = f"{public(url)!r} is not an http or https address without a user name"
        raise UsageError(Problem(message, BY_HAND))
    home = server_of(url)
    for _ in range(_MAX_REDIRECTS):
        headers = {"Accept": accept, "User-Agent": "vllm-graft"}
        if token and server_of(url) == home:
            headers["Authorization"] = f"Bearer {token}"
        reply = _request(url, headers, progress)
        if reply.status not in _REDIRECTS or "Location" not in reply.headers:
            return reply
        url = _redirected(url, reply.headers["Location"])
    raise refusal(f"{public(url)} redirects more than {_MAX_REDIRECTS} times", BY_HAND)


def server_of(url: str) -> str:
    return "/".join(public(url).split("/")[:3]).lower()


def public(url: str) -> str:
    """An address without the parts that may hold a secret, fit to print and to store."""
    scheme, separator, rest = url.partition("#")[0].partition("?")[0].partition("://")
    host, slash, path = rest.partition("/")
    return scheme + separator + host.rpartition("@")[2] + slash + path


def _is_address(url: str) -> bool:
    with suppress(ValueError):
        parts = urlsplit(url)
        is_web = parts.scheme in ("http", "https") and parts.port != 0
        return is_web and bool(parts.hostname) and parts.username is None
    return False


def _redirected(url: str, location: str) -> str:
    with suppress(ValueError):
        target = urljoin(url, location)
        if _is_address(target) and urlsplit(target).scheme in ("https", urlsplit(url).scheme):
            return target
    raise refusal(f"{public(url)} redirects to {public(location)}, which is not safe", BY_HAND)


def _request(url: str, headers: Mapping[str, str], progress: Progress) -> Reply:
    proxies = urllib.request.ProxyHandler({} if urlsplit(url).hostname in _LOCAL_HOSTS else None)
    opener = urllib.request.build_opener(proxies, _EveryReply)
    try:
        request = urllib.request.Request(url, headers=dict(headers))
        with opener.open(request, timeout=_TIMEOUT_SECONDS) as response:
            body, total = bytearray(), response.length
            while chunk := response.read(1 << 16):
                body += chunk
                if len(body) > MAX_BYTES:
                    fault = f"{public(url)} is larger than {MAX_BYTES >> 20} MiB"
                    raise refusal(fault, "check that it is the address of a diff")
                progress(len(body), total)
            # A diff that is cut off between two files would still apply.
            if total is not None and len(body) < total:
                raise OSError(f"the reply ended after {len(body)} of {total} bytes")
            return Reply(response.status, response.headers, bytes(body))
    except (http.client.InvalidURL, UnicodeError):
        raise refusal(f"{public(url)!r} is not a valid address", BY_HAND) from None
    except (OSError, http.client.HTTPException) as error:
        message = f"cannot download {public(url)}: {getattr(error, 'reason', error)}"
        raise refusal(message, f"check the address and the network, or {BY_HAND}") from None
