"""Decodes a kit's text files, however an editor or a shell saved them."""

import codecs
import re
from collections.abc import Iterator
from contextlib import suppress

_COMMENT = re.compile(r"(^|\s)#.*")
_CONSOLE_CODE_PAGES = ("cp437", "cp850")


def decode(content: bytes) -> str:
    """UTF-8, or UTF-16 as Windows writes it. Other bytes survive `encode`."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return _ungarbled(content.decode("utf-16", "replace"))
    if content[1:8:2] == bytes(4):
        return _ungarbled(content.decode("utf-16-le", "replace"))
    return content.decode("utf-8-sig", "surrogateescape")


def _ungarbled(text: str) -> str:
    """PowerShell's `>` reads a program's UTF-8 in the console's code page. Undo that."""
    for code_page in _CONSOLE_CODE_PAGES:
        with suppress(UnicodeError):
            return text.encode(code_page).decode("utf-8")
    return text


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def without_comment(line: str) -> str:
    return _COMMENT.sub("", line).strip()


def entries(content: bytes) -> Iterator[tuple[int, str]]:
    """The numbered lines of a list file, without comments and blank lines."""
    for number, line in enumerate(decode(content).splitlines(), start=1):
        if entry := without_comment(line.removeprefix("\ufeff")):
            yield number, entry
