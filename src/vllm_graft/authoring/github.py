"""Fetches a pull request or a commit through GitHub's REST API."""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from vllm_graft.authoring import web
from vllm_graft.errors import GraftError, Problem, UsageError, refusal

_GITHUB, _GITHUB_API = "https://github.com", "https://api.github.com"
_PAGE = re.compile(
    r"/(?P<repository>[\w.-]+/[\w.-]+)/(?:"
    r"(?:pull/\d+/(?:commits|changes)|commit)/(?P<commit>[0-9a-f]{7,40})"
    r"|pull/(?P<number>\d+)(?:/(?:files|changes|commits|checks))?"
    r")(?P<raw>\.diff|\.patch)?/?",
    re.ASCII,
)
_TOO_LARGE = (406, 422)


@dataclass(frozen=True)
class Page:
    """A pull request or a commit. `resource` is its address in the API."""

    url: str
    resource: str
    label: str
    token: str | None


@dataclass(frozen=True)
class Fetched:
    diff: bytes
    title: str
    origin: str


def page_at(url: str) -> Page | None:
    """What an address shows, if it is on GitHub or laid out as on a GitHub Enterprise Server."""
    server = web.server_of(url)
    match = _PAGE.fullmatch(web.public(url)[len(server) :])
    server = _GITHUB if re.fullmatch(r"https?://(www\.)?github\.com", server) else server
    is_home = server == web.server_of(os.environ.get("GITHUB_SERVER_URL") or _GITHUB)
    if not match or (match["raw"] and not is_home and server != _GITHUB):
        return None
    api = _GITHUB_API if server == _GITHUB else f"{server}/api/v3"
    if is_home:
        api = os.environ.get("GITHUB_API_URL", "").rstrip("/") or api
    repository, commit, number = match["repository"], match["commit"], match["number"]
    return Page(
        url=f"{server}/{repository}/" + (f"commit/{commit}" if commit else f"pull/{number}"),
        resource=f"{api}/repos/{repository}/"
        + (f"commits/{commit}" if commit else f"pulls/{number}"),
        label=f"commit-{commit[:10]}" if commit else f"pr-{number}",
        token=_token() if is_home else None,
    )


def fetch(page: Page, progress: web.Progress) -> Fetched:
    """The whole change as one diff: a pull request's commits may hold merges, which mail drops."""
    reply = web.get(page.resource, progress, "application/vnd.github+json", page.token)
    facts = _json(_checked(page, reply))
    head = _text(facts, "head", "sha")
    if not (head or _text(facts, "sha")):
        raise refusal(f"{page.resource} did not answer as GitHub's API does", web.BY_HAND)
    url = web.public(_text(facts, "html_url")) or page.url
    reply = web.get(page.resource, progress, "application/vnd.github.diff", page.token)
    if reply.status in _TOO_LARGE:
        # The API stops at 300 files or 20,000 lines. The site goes further.
        reply = web.get(f"{page.url}.diff", progress)
    title = _text(facts, "title") or _text(facts, "commit", "message").partition("\n")[0]
    return Fetched(_checked(page, reply), title, f"{url}, at {head}" if head else url)


def _token() -> str | None:
    token = (os.environ.get("GH_TOKEN") or os.environ.get("GITHUB_TOKEN") or "").strip()
    if not (token.isascii() and token.isprintable()):
        message = "GH_TOKEN or GITHUB_TOKEN is not printable ASCII"
        raise UsageError(Problem(message, "set it to the token alone"))
    return token or None


def _checked(page: Page, reply: web.Reply) -> bytes:
    if reply.status != 200:
        raise _explain(page, reply)
    return reply.body


def _explain(page: Page, reply: web.Reply) -> GraftError:
    said = _text(_json(reply.body), "message")
    again = f"then run `graft add {page.url}`"
    server = web.server_of(page.url)
    sign_in = "set GH_TOKEN" + ("" if server == _GITHUB else f" and GITHUB_SERVER_URL={server}")
    if wait := _rate_limit(reply, said):
        remedy = f"wait {wait}" if page.token else f"{sign_in} for a higher limit, or wait {wait}"
        return refusal("GitHub's rate limit is used up", f"{remedy}, {again}")
    if reply.status == 404:
        remedy = "give the token access" if page.token else sign_in
        hint = f"check the address; for a private repository, {remedy}, {again}"
        return refusal(f"{page.url} was not found (404)", hint)
    remedy = "check GH_TOKEN or GITHUB_TOKEN" if reply.status in (401, 403) else "wait a minute"
    answer = f"GitHub answered {reply.status} for {page.url}"
    return refusal(f"{answer}: {said}" if said else answer, f"{remedy}, {again}")


def _rate_limit(reply: web.Reply, said: str) -> str | None:
    """How long GitHub asks us to wait, if that is why it refused."""
    if reply.status not in (403, 429):
        return None
    if reply.headers.get("Retry-After", "").isdecimal():
        return f"{reply.headers['Retry-After']} seconds"
    if reply.headers.get("X-RateLimit-Remaining") == "0":
        with suppress(ValueError, OverflowError, OSError):
            reset = int(reply.headers.get("X-RateLimit-Reset", ""))
            return f"until {datetime.fromtimestamp(reset, timezone.utc):%H:%M:%S} UTC"
    return "a minute" if reply.status == 429 or "rate limit" in said.lower() else None


def _json(body: bytes) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(body)
    return None


def _text(value: Any, *keys: str) -> str:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, str) else ""
