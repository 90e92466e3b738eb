"""Starts `vllm serve` on loopback, talks to it, and stops it with all its workers."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# Without these, vLLM sizes its cache for a machine of its own and compiles for many minutes.
SMALL_SERVER = (
    "--enforce-eager",
    "--max-model-len=256",
    "--max-num-seqs=2",
    "--max-num-batched-tokens=256",
    "--kv-cache-memory-bytes=268435456",
    "--gpu-memory-utilization=0.1",
)

_HOST = "127.0.0.1"
_NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_LOG_PREFIX = re.compile(r"^(\([^)]*pid=\d+\) ?)?([A-Z]+ [\d-]+ [\d:.]+ \[[^]]*\] ?)?")
_SHOWN_LINES = 40


class ServerError(Exception):
    """The server did not start, or refused a request."""


@dataclass(frozen=True)
class Server:
    url: str
    process: subprocess.Popen[bytes]
    log: Path

    def complete(self, prompt: str | Sequence[int], **parameters: Any) -> dict[str, Any]:
        """The first choice of a greedy completion."""
        body = {"prompt": prompt, "temperature": 0} | parameters
        choice: dict[str, Any] = self.ask("/v1/completions", body)["choices"][0]
        return choice

    def ask(self, route: str, body: Any = None, engine: int | None = None) -> Any:
        """`engine` names the data-parallel rank that is to answer."""
        content = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        if engine is not None:
            headers["X-data-parallel-rank"] = str(engine)
        request = urllib.request.Request(self.url + route, content, headers)
        try:
            with _NO_PROXY.open(request, timeout=600) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise self.failure(f"answered {error.code}: {error.read().decode()}") from None
        except OSError as error:
            raise self.failure(f"did not answer: {error}") from None

    def failure(self, what: str) -> ServerError:
        return ServerError(f"{excerpt(self.log)}\n\nvllm serve {what}. Its whole log is {self.log}")

    def wait_until_ready(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while self.process.poll() is None:
            with contextlib.suppress(OSError), _NO_PROXY.open(f"{self.url}/health", timeout=5):
                return
            if time.monotonic() > deadline:
                raise self.failure(f"was not ready after {timeout:.0f} s")
            time.sleep(1)
        raise self.failure(f"exited with status {self.process.returncode} before it was ready")


def excerpt(log: Path) -> str:
    """The end of a log, then its first error: the later ones only say that a process has died."""
    lines = log.read_text(errors="replace").splitlines()
    parts = {"The end": lines[-_SHOWN_LINES:], "The first error": _first_error(lines)}
    return "\n\n".join(
        "\n".join([f"{title} of {log.name}:", *part]) for title, part in parts.items() if part
    )


def _first_error(lines: Sequence[str]) -> list[str]:
    """The first traceback that is no warning's, or else the first line logged as an error."""
    logged = []
    for index, line in enumerate(lines):
        prefix, text = _split(line)
        if text.startswith("Traceback (most") and not re.search("WARNING|INFO|DEBUG", prefix):
            return _traceback(prefix, lines[index + 1 :])
        if "ERROR" in prefix:
            logged.append(line)
    return logged[:1]


def _split(line: str) -> tuple[str, str]:
    """A line's prefix, which names the process and the level, and its text."""
    text = _LOG_PREFIX.sub("", line)
    return line.removesuffix(text), text


def _traceback(own_prefix: str, rest: Sequence[str]) -> list[str]:
    """Its last frames, and the exception. Other processes' lines may lie in between."""
    own = [text for prefix, text in map(_split, rest) if prefix == own_prefix]
    end = next((index for index, text in enumerate(own) if text[:1].strip()), len(own))
    return [own_prefix + text for text in own[max(0, end - _SHOWN_LINES) : end + 3]]


@contextlib.contextmanager
def serve(
    model: str | Path,
    arguments: Sequence[str],
    *,
    log: Path,
    port: int = 0,
    environment: Mapping[str, str] | None = None,
    timeout: float = 900,
) -> Iterator[Server]:
    """Yields a ready server from this interpreter's vLLM. Port 0 picks a free one."""
    port = claim_port(port)
    arguments = [*arguments, f"--host={_HOST}", f"--port={port}"]
    with started(model, arguments, log, environment) as process:
        server = Server(f"http://{_HOST}:{port}", process, log)
        server.wait_until_ready(timeout)
        yield server


@contextlib.contextmanager
def started(
    model: str | Path, arguments: Sequence[str], log: Path, environment: Mapping[str, str] | None
) -> Iterator[subprocess.Popen[bytes]]:
    """Yields the process of a `vllm serve`, which need not listen."""
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model)]
    with log.open("wb") as output:
        process = subprocess.Popen(
            [*command, *arguments],
            env={**os.environ, "PYTHONUNBUFFERED": "1", **(environment or {})},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        _stop(process)


def claim_port(port: int = 0) -> int:
    """Checks that the port is free, or another server's answers would pass for ours."""
    try:
        with socket.create_server((_HOST, port)) as listener:
            return int(listener.getsockname()[1])
    except (OSError, OverflowError) as error:
        raise ServerError(f"cannot listen on port {port}: {error}") from None


def _stop(process: subprocess.Popen[bytes]) -> None:
    try:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(30)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
