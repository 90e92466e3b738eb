"""Decodes a kit's text files, however an editor or a shell saved them."""

import codecs
import re
from collections.abc import Iterator

_COMMENT = re.compile(r"(^|\s)#.*")


def decode(content: bytes) -> str:
    """UTF-8, or UTF-16 behind its byte-order mark. Other bytes survive `encode`."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", "replace")
    return content.decode("utf-8-sig", "surrogateescape")


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def entries(content: bytes) -> Iterator[tuple[int, str]]:
    """The numbered lines of a list file, without comments and blank lines."""
    for number, line in enumerate(decode(content).splitlines(), start=1):
        if entry := _COMMENT.sub("", line).strip():
            yield number, entry
