"""Undoes the transfer encoding that a mail program gave a patch."""

import binascii
import re
from contextlib import suppress

from vllm_graft.kit.text import decode, encode

MAIL_START = re.compile(r"From \S+ +\w{3} \w{3} +\d+ \d\d:\d\d")

_BETWEEN_MAILS = re.compile(f"^(?={MAIL_START.pattern})", re.MULTILINE)
_ENCODING = re.compile(r"^content-transfer-encoding: *(quoted-printable|base64)\s", re.I | re.M)
_BASE64 = re.compile(rb"[A-Za-z0-9+/=\r\n]+\n")
_END_OF_HEADERS = re.compile(r"\n\r?\n|\n(?=diff |--- )")


def decode_mails(text: str) -> str:
    """A mailbox with each body in plain text. Anything else comes back as it is."""
    if "ransfer-" not in text and "RANSFER-" not in text:
        return text
    return "".join(map(_decoded, _BETWEEN_MAILS.split(text)))


def _decoded(mail: str) -> str:
    gap = _END_OF_HEADERS.search(mail)
    encoding = gap and _ENCODING.search(mail, 0, gap.end())
    if not (gap and encoding):
        return mail
    headers, body = mail[: gap.end()], encode(mail[gap.end() :])
    if encoding[1].lower() == "quoted-printable":
        return headers + decode(binascii.a2b_qp(body))
    if coded := _BASE64.match(body):
        with suppress(binascii.Error):
            return (
                f"{headers}{decode(binascii.a2b_base64(coded[0]))}\n{decode(body[coded.end() :])}"
            )
    return mail
