"""The image's health check: asks /health of the server that the container was started with."""

import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

import yaml

from vllm_graft.http_client import OwnServer, TooLarge, Unreachable, request

VARIABLE = "GRAFT_HEALTH_URL"
_TIMEOUT_SECONDS, _MOST_BYTES = 10, 2**30
_LOOPBACK_FOR = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}
_UNIX = "+unix"  # As in http+unix://%2Frun%2Fvllm.sock/health


def health_url(command: Sequence[str], folder: Path = Path()) -> str | None:
    """Where this `vllm serve` command, run in `folder`, answers. None for a headless node."""
    options = _options(command)
    if "config" in options:
        configured = yaml.safe_load((folder / options["config"]).read_bytes())
        pairs = ((key, value) for key, value in dict(configured).items() if value)
        options = {key.replace("_", "-"): str(value) for key, value in pairs} | options
    if "headless" in options:
        return None
    scheme = "https" if "ssl-certfile" in options else "http"
    if "uds" in options:
        return f"{scheme}{_UNIX}://{quote(str(folder / options['uds']), safe='')}/health"
    host = options.get("host", "")
    host = _LOOPBACK_FOR.get(host, host)
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{options.get('port', 8000)}/health"


def _options(command: Sequence[str]) -> dict[str, str]:
    options = {}
    for word, following in zip(command, [*command[1:], ""], strict=False):
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            options[name.replace("_", "-")] = value if equals else following
    return options


def url_of(process: int) -> str | None:
    """The same for a running process, which may be a shell that was given the command as text."""
    command: list[str] = []
    for word in os.fsdecode(Path(f"/proc/{process}/cmdline").read_bytes()).split("\0"):
        command += shlex.split(word) if " serve " in word else [word]
    return health_url(command, Path(f"/proc/{process}/cwd"))


def ask(url: str) -> None:
    parts = urlsplit(url)
    if parts.scheme.removesuffix(_UNIX) not in ("http", "https"):
        raise ValueError(f"it must start with http://, https:// or http{_UNIX}://")
    socket_file = None
    if parts.scheme.endswith(_UNIX):
        socket_file = unquote(parts.netloc)
        parts = parts._replace(scheme=parts.scheme.removesuffix(_UNIX), netloc="localhost")
    try:
        reply = request(
            parts.geturl(), {}, _MOST_BYTES, own=OwnServer(_TIMEOUT_SECONDS, socket_file)
        )
    except (Unreachable, TooLarge) as error:
        raise OSError(str(error) or "its answer is too long") from None
    if reply.status >= 400:
        raise OSError(f"it answered {reply.status}")


def main() -> None:
    url = None
    try:
        if url := os.environ.get(VARIABLE) or url_of(1):
            ask(url)
    except (OSError, ValueError, TypeError, yaml.YAMLError) as error:
        place = url or "the server's command"
        sys.exit(f"{place}: {error}. If the server listens elsewhere, set {VARIABLE}.")


if __name__ == "__main__":
    main()
