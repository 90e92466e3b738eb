"""One start of `vllm serve`, on a socket that only this command knows."""

import contextlib
import json
import secrets
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_graft.child import process_group, python_code
from vllm_graft.http_client import Unreachable
from vllm_graft.runtime.caches import Gpu, Manifest
from vllm_graft.warm.traffic import Client, Refused, exercise

_SERVE = "from vllm.entrypoints.cli.main import main; main()"
_IDENTIFY = """import json, pathlib, vllm, torch
from vllm._graft import caches, identity
if torch.cuda.is_available():
    torch.cuda.init()  # As in a worker.
kit = identity.installed_kit()
pathlib.Path(sys.argv[1]).write_text(json.dumps([kit.digest, kit.release, vars(caches.this_gpu())]))
"""
_NO_TLS = ("--ssl-keyfile=None", "--ssl-certfile=None", "--ssl-ca-certs=None")
_STOP_SECONDS = 60


class StartFailed(Exception):
    """vLLM ended early, or refused a request."""


@dataclass(frozen=True)
class Vllm:
    python: str
    environment: dict[str, str]
    scratch: Path
    log: Any

    def identity(self) -> Manifest:
        answer = self.scratch / "identity.json"
        command = [*python_code(self.python, _IDENTIFY), str(answer)]
        with process_group(command, self.environment, self.log) as process:
            if process.wait():
                raise StartFailed(f"importing vLLM failed with status {process.returncode}")
        kit, release, gpu = json.loads(answer.read_text())
        return Manifest(kit, release, Gpu(**gpu))

    def serve_once(self, arguments: Sequence[str], announce: Callable[[str], None]) -> None:
        client = Client(self.scratch / "socket", secrets.token_hex())
        own = [f"--uds={client.socket_file}", f"--api-key={client.key}", *_NO_TLS]
        command = [*python_code(self.python, _SERVE), "serve", *arguments, *own]
        with process_group(command, self.environment, self.log) as server:
            announce("Starting the server")
            while not _answers(client):
                if server.poll() is not None:
                    raise StartFailed(f"vLLM ended with status {server.returncode} as it started")
                time.sleep(1)
            announce("Sending requests")
            try:
                exercise(client)
            except (Refused, Unreachable) as error:
                raise StartFailed(f"vLLM failed at a request: {error}") from None
            server.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(_STOP_SECONDS)


def _answers(client: Client) -> bool:
    try:
        client.ask("/v1/models")
    except Unreachable:
        return False
    except Refused as error:
        raise StartFailed(f"vLLM failed at a request: {error}") from None
    return True
