"""The image's health check: asks /health of the server that the container was started with."""

import http.client
import os
import ssl
import sys
import urllib.request
from collections.abc import Sequence
from pathlib import Path

VARIABLE = "GRAFT_HEALTH_URL"
_TIMEOUT_SECONDS = 10
_LOOPBACK_FOR = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}


def health_url(command: Sequence[str]) -> str | None:
    """Where this `vllm serve` command line answers. None for a headless node, which does not."""
    options = {}
    for word, following in zip(command, [*command[1:], ""], strict=False):
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            options[name.replace("_", "-")] = value if equals else following
    if "--headless" in options:
        return None
    host = options.get("--host", "")
    host = _LOOPBACK_FOR.get(host, host)
    scheme = "https" if "--ssl-certfile" in options else "http"
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{options.get('--port', 8000)}/health"


def ask(url: str) -> None:
    # The certificate is for the server's public name, and the request holds no secret.
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
    urllib.request.build_opener(*handlers).open(url, timeout=_TIMEOUT_SECONDS).close()


def main() -> None:
    url = os.environ.get(VARIABLE) or health_url(
        os.fsdecode(Path("/proc/1/cmdline").read_bytes()).replace("\0", " ").split()
    )
    try:
        if url:
            ask(url)
    except (OSError, ValueError, http.client.HTTPException) as error:
        sys.exit(f"{url}: {error}. If the server listens elsewhere, set {VARIABLE}.")


if __name__ == "__main__":
    main()
