"""Undoes the transfer encoding that a mail program gave a patch."""

import re

from vllm_graft.kit.text import decode, encode

MAIL_START = re.compile(r"From \S+ +\w{3} \w{3} +\d+ \d\d:\d\d")

_BETWEEN_MAILS = re.compile(f"^(?={MAIL_START.pattern})", re.MULTILINE)
_HEADER = re.compile(r"^[\w-]+:.*\n([ \t].*\n)*", re.MULTILINE)
_END_OF_HEADERS = re.compile(r"\n\r?\n|\n(?=diff |--- )")
_ENCODINGS = ("quoted-printable", "base64")


def decode_mails(text: str) -> str:
    """A mailbox with each body in plain text. Anything else comes back as it is."""
    if "ransfer-" not in text and "RANSFER-" not in text:
        return text
    return "".join(map(_decoded, _BETWEEN_MAILS.split(text)))


def _decoded(mail: str) -> str:
    """Its headers, then the text of each part."""
    # Imported here, as few diffs need it and it would slow every command's start.
    from email import message_from_bytes

    if not (gap := _END_OF_HEADERS.search(mail)):
        return mail
    opening, body = mail[: gap.end()], mail[gap.end() :]
    # A kit's diff may have comments among its fields, which a mail may not.
    headers = "".join(header[0] for header in _HEADER.finditer(opening))
    if re.search(r"(?im)^content-transfer-encoding: *base64", headers):
        # A mailing list appends its footer in plain text.
        body = re.split(r"\n(?=.*[^A-Za-z0-9+/=\r\n])", body, maxsplit=1)[0]
    message = message_from_bytes(encode(f"{headers}\n{body}"))
    parts = [part for part in message.walk() if not part.is_multipart()]
    encodings = (str(part["Content-Transfer-Encoding"]).strip().lower() for part in parts)
    if not any(encoding in _ENCODINGS for encoding in encodings):
        return mail
    texts = (p.get_payload(decode=True) for p in parts if p.get_content_type() != "text/html")
    return opening + "\n".join(decode(text) for text in texts if isinstance(text, bytes))
