"""Downloads a diff over HTTP."""

from __future__ import annotations

from contextlib import suppress
from urllib.parse import urljoin, urlsplit

from vllm_graft.errors import Problem, UsageError, refusal
from vllm_graft.http_client import Progress, Reply, TooLarge, Unreachable, is_address, request
from vllm_graft.kit.limits import MAX_BYTES

__all__ = ["BY_HAND", "Progress", "Reply", "get", "public", "server_of"]

BY_HAND = "save the diff to a file, then run `graft add FILE`"

_MAX_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)


def get(url: str, progress: Progress, accept: str = "*/*", token: str | None = None) -> Reply:
    """Follow redirects to the last reply. `token` goes only to the server that `url` names."""
    if not is_address(url):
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


def _redirected(url: str, location: str) -> str:
    with suppress(ValueError):
        target = urljoin(url, location)
        if is_address(target) and urlsplit(target).scheme in ("https", urlsplit(url).scheme):
            return target
    raise refusal(f"{public(url)} redirects to {public(location)}, which is not safe", BY_HAND)


def _request(url: str, headers: dict[str, str], progress: Progress) -> Reply:
    try:
        return request(url, headers, MAX_BYTES, progress)
    except TooLarge:
        fault = f"{public(url)} is larger than {MAX_BYTES >> 20} MiB"
        raise refusal(fault, "check that it is the address of a diff") from None
    except Unreachable as error:
        hint = f"{error.remedy or 'check the address and the network'}, or {BY_HAND}"
        raise refusal(f"cannot download {public(url)}: {error}", hint) from None
