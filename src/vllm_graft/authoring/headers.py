"""Edits the text that opens a change, and leaves the rest as it is."""

from __future__ import annotations

import re
from collections.abc import Mapping

from vllm_graft.kit.mail import decode_mails
from vllm_graft.kit.text import decode, encode

_FIRST_FILE = re.compile(r"^(diff -|Index: |--- .*\n\+\+\+ )", re.MULTILINE)
_FIRST_CODE = re.compile(r"^[^#\s]", re.MULTILINE)
_MAIL_START = re.compile(r"From \S+ .*\n")
_DIFFSTAT = re.compile(r"^---\r?\n( .*\|.*\n)+( .*\n)*\s*\Z", re.MULTILINE)


def preamble(content: bytes) -> bytes:
    """A diff's fields and prose, without a mail's count of changed lines, to open another."""
    text = _field("Content-Transfer-Encoding").sub("", decode_mails(decode(content)))
    opening = _DIFFSTAT.sub("", text[: _first_file(text)].replace("\r\n", "\n")).strip("\n")
    return encode(f"{opening}\n\n" if opening else "")


def with_fields(content: bytes, fields: Mapping[str, str | None]) -> bytes:
    """The diff in UTF-8, with these fields set or, for None, removed. A mail stays a mail."""
    text = decode(content)
    if "\n" not in text:
        text = text.replace("\r", "\n")
    start = _first_file(text)
    opening, body = text[:start], text[start:]
    end = "\r\n" if text.partition("\n")[0].endswith("\r") else "\n"
    added = ""
    for name, value in fields.items():
        line = "" if value is None else f"{name}: {_one_line(value)}{end}"
        if found := _field(name).search(opening):
            line = (found[1] or "") + line if line else ""
            opening = opening[: found.start()] + line + _field(name).sub("", opening[found.end() :])
        else:
            added += line
    if added and (not opening or opening[0] in " \t"):
        added += end
    envelope = _MAIL_START.match(opening)
    position = envelope.end() if envelope else 0
    return encode(opening[:position] + added + opening[position:] + body)


def without_comment_field(module: bytes, name: str) -> bytes:
    """An override without a field of its leading comments."""
    return with_comment_field(module, name, None)


def with_comment_field(module: bytes, name: str, value: str | None) -> bytes:
    """An override with a field of its leading comments set or, for None, removed."""
    text = decode(module)
    code = _FIRST_CODE.search(text)
    start = code.start() if code else len(text)
    opening, body = text[:start], text[start:]
    end = "\r\n" if "\r\n" in text else "\n"
    opening += end if opening and not opening.endswith("\n") else ""
    # After the other comments, of which a shebang or an encoding must stay first.
    place = found.start() if (found := _field(name).search(opening)) else len(opening)
    line = "" if value is None else f"# {name}: {value}{end}"
    return encode(opening[:place] + line + _field(name).sub("", opening[place:]) + body)


def has_field(content: bytes, name: str) -> bool:
    return with_fields(content, {name: None}) != with_fields(content, {})


def _field(name: str) -> re.Pattern[str]:
    """A field and the indented lines that continue it, in a comment or not."""
    return re.compile(
        rf"^(# ?)?{name}[ \t]*:.*\n((# )?[ \t]+\S.*\n)*", re.MULTILINE | re.IGNORECASE
    )


def _first_file(text: str) -> int:
    first = _FIRST_FILE.search(text)
    return first.start() if first else len(text)


def _one_line(value: str) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in value).split())
