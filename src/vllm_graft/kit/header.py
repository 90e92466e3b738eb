"""Reads the DEP-3-style fields that open a change."""

import re
import textwrap
from collections.abc import Iterable
from itertools import takewhile

from vllm_graft.errors import refusal
from vllm_graft.kit.model import Header
from vllm_graft.kit.releases import is_release
from vllm_graft.kit.text import decode

_FIELD = re.compile(r"([A-Za-z][\w-]*)\s*:(.*)")
_COMMENT_MARK = re.compile(r"^# ?")
_MAIL_TAG = re.compile(r"^\[PATCH[^]]*\]\s*")


def override_header(content: bytes) -> Header:
    """The fields in a module's leading comment block."""
    lines = decode(content).splitlines()
    return _header(takewhile(lambda line: line.startswith("#") or not line.strip(), lines))


def diff_header(content: bytes) -> Header:
    """The fields in the text before a diff's first file."""
    lines = decode(content).splitlines()
    return _header(takewhile(lambda line: not line.startswith(("diff --git ", "+++ ")), lines))


def _header(lines: Iterable[str]) -> Header:
    fields = _fields(lines)
    releases = tuple(fields.get("releases", "").replace(",", " ").split())
    for release in releases:
        if not is_release(release):
            raise refusal(
                f"the Releases field holds {release!r}, which is not a release",
                "list exact releases, as in `Releases: 0.22.1, 0.35.0`, then run `graft apply`",
            )
    subject = _MAIL_TAG.sub("", fields.get("subject", "").replace("\n", " "))
    return Header(
        description=fields.get("description", subject),
        kind=fields.get("kind", "").lower(),
        upstream=fields.get("upstream", "").replace("\n", " "),
        proof=fields.get("proof", ""),
        releases=releases,
    )


def _fields(lines: Iterable[str]) -> dict[str, str]:
    values: dict[str, list[str]] = {}
    current: list[str] = []
    for raw in lines:
        line = _COMMENT_MARK.sub("", raw).rstrip()
        if field := _FIELD.fullmatch(line):
            current = [field[2].strip()]
            values.setdefault(field[1].lower(), current)
        elif line[:1].isspace():
            current.append("" if line.strip() == "." else line)
        else:
            current = []
    return {
        name: "\n".join([first, textwrap.dedent("\n".join(rest))]).strip()
        for name, (first, *rest) in values.items()
    }
