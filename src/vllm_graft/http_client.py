"""The one HTTP client: one request, with no redirect followed and every status handed back."""

from __future__ import annotations

import http.client
import ipaddress
import socket
import ssl
import urllib.request
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.message import Message
from typing import Any
from urllib.parse import urlsplit

Progress = Callable[[int, int | None], None]
"""Told the bytes so far, and their total if the server gives it."""

_TIMEOUT_SECONDS = 30
_TRUST_IT = "set SSL_CERT_FILE to a file with the certificate of the server, or of its authority"
_NO_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")
_NAME_MISMATCHES = (62, 64)  # OpenSSL's codes, for a host name and for an IP address


@dataclass(frozen=True)
class Reply:
    status: int
    headers: Message
    body: bytes


@dataclass(frozen=True)
class OwnServer:
    """How to reach a server in this container: through no proxy, and perhaps by a socket's file.

    Its certificate is not checked, as that is for its public name.
    """

    timeout: float | None
    socket_file: str | None = None


class Unreachable(Exception):
    """There was no whole reply. `remedy` is set if the cause tells what it is."""

    def __init__(self, reason: object, remedy: str | None = None) -> None:
        super().__init__(str(reason))
        self.remedy = remedy


class TooLarge(Exception):
    """The reply is longer than the caller allows."""


class _EveryReply(urllib.request.HTTPErrorProcessor):
    def http_response(
        self, request: urllib.request.Request, response: http.client.HTTPResponse
    ) -> http.client.HTTPResponse:
        return response

    https_response = http_response


class _OwnHandler(urllib.request.HTTPHandler, urllib.request.HTTPSHandler):
    def __init__(self, server: OwnServer) -> None:
        super().__init__()

        class Plain(http.client.HTTPConnection):
            def connect(self) -> None:
                if server.socket_file is None:
                    return super().connect()
                self.sock = socket.socket(socket.AF_UNIX)
                self.sock.settimeout(server.timeout)
                self.sock.connect(server.socket_file)

        class Secure(http.client.HTTPSConnection, Plain):
            pass

        self._plain, self._secure = Plain, Secure

    def http_open(self, req: urllib.request.Request) -> Any:
        return self.do_open(self._plain, req)

    def https_open(self, req: urllib.request.Request) -> Any:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        return self.do_open(self._secure, req, context=tls)


def is_address(url: str) -> bool:
    """Whether it is an http or https address without a user name."""
    with suppress(ValueError):
        parts = urlsplit(url)
        is_web = parts.scheme in ("http", "https") and parts.port != 0
        return is_web and bool(parts.hostname) and parts.username is None
    return False


def request(
    url: str,
    headers: Mapping[str, str],
    most_bytes: int,
    progress: Progress | None = None,
    *,
    posted: bytes | None = None,
    own: OwnServer | None = None,
) -> Reply:
    is_direct = own or _is_local(urlsplit(url).hostname or "")
    proxies = urllib.request.ProxyHandler({} if is_direct else None)
    opener = urllib.request.build_opener(proxies, _EveryReply, *([_OwnHandler(own)] if own else []))
    try:
        asked = urllib.request.Request(url, posted, dict(headers))
        with opener.open(asked, timeout=own.timeout if own else _TIMEOUT_SECONDS) as response:
            body, total = bytearray(), response.length
            while chunk := response.read(1 << 16):
                body += chunk
                if len(body) > most_bytes:
                    raise TooLarge
                if progress:
                    progress(len(body), total)
    except (http.client.InvalidURL, UnicodeError):
        # Their messages quote the address, which may hold a secret.
        raise Unreachable("it is not a valid address") from None
    except (OSError, http.client.HTTPException) as error:
        raise _explained(getattr(error, "reason", None) or error) from None
    # A diff that is cut off between two files would still apply.
    if total is not None and len(body) < total:
        raise Unreachable(f"the reply ended after {len(body)} of {total} bytes")
    return Reply(response.status, response.headers, bytes(body))


def _explained(reason: object) -> Unreachable:
    if isinstance(reason, ssl.SSLCertVerificationError):
        is_misnamed = reason.verify_code in _NAME_MISMATCHES
        remedy = "use the name that its certificate is for" if is_misnamed else _TRUST_IT
        return Unreachable(f"its certificate is not trusted: {reason.verify_message}", remedy)
    if isinstance(reason, ssl.SSLError) and reason.reason in _NO_TLS:
        return Unreachable("the server does not answer in TLS", "use http:// in place of https://")
    return Unreachable(reason)


def _is_local(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
