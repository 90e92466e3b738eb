"""Reads a diff from a file, standard input or an address, with where it came from."""

from __future__ import annotations

import hashlib
import re
import sys
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from vllm_graft.authoring import github, web
from vllm_graft.errors import Problem, UsageError, refusal
from vllm_graft.kit.limits import MAX_BYTES
from vllm_graft.kit.series import is_diff_name

STANDARD_INPUT = "-"

_ADDRESS = re.compile(r"[a-z][a-z0-9+]*://", re.IGNORECASE)
_SLUG_WORDS = 6


@dataclass(frozen=True)
class Incoming:
    """A diff on its way into a kit. `file_name` is what it is called unless the user says."""

    content: bytes
    file_name: str
    origin: str
    title: str | None = None


def read_source(source: str, progress: web.Progress) -> Incoming:
    if _ADDRESS.match(source):
        return _download(source, progress)
    if source == STANDARD_INPUT:
        name, content = "standard input", sys.stdin.buffer.read(MAX_BYTES + 1)
    else:
        path = Path(source)
        if not path.exists() or path.is_dir():
            hint = "pass a diff, a mailbox, or an address that starts with https://"
            raise UsageError(Problem(f"{source} is not a file", hint))
        with path.open("rb") as stream:
            name, content = path.name, stream.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        fault = f"{name} is larger than {MAX_BYTES >> 20} MiB"
        raise refusal(fault, "check that it is the diff that you meant")
    return Incoming(content, _file_name(name), _with_hash(name, content))


def shown(source: str) -> str:
    """`source` as messages may repeat it."""
    return web.public(source) if _ADDRESS.match(source) else source


def _download(url: str, progress: web.Progress) -> Incoming:
    if page := github.page_at(url):
        fetched = github.fetch(page, progress)
        title = re.sub(r"^(\s*\[[^]]*\])+", "", fetched.title)
        words = re.findall(r"[a-z0-9]+", title.lower())[:_SLUG_WORDS]
        name = _file_name("-".join([page.label, *words]))
        return Incoming(fetched.diff, name, fetched.origin, fetched.title or None)
    reply, address = web.get(url, progress), web.public(url)
    if reply.status != 200:
        raise refusal(f"{address} answered {reply.status}", f"check the address, or {web.BY_HAND}")
    name = PurePosixPath(unquote(address)).name
    return Incoming(reply.body, _file_name(name), _with_hash(address, reply.body))


def _with_hash(place: str, content: bytes) -> str:
    return f"{place}, sha256:{hashlib.sha256(content).hexdigest()}"


def _file_name(name: str) -> str:
    path = PurePosixPath(name)
    suffix = path.suffix if is_diff_name(name) else ".patch"
    stem = re.sub(r"[^\w.+-]+", "-", path.stem).strip(".+-")[:60]
    return (stem or "change") + suffix
