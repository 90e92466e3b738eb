"""One side's server, from its start to its end."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil

from benchmarks.serve import turns
from benchmarks.serve.sides import Side
from scripts.harness.engine import side_environment
from scripts.harness.server import Server

_HOST = "127.0.0.1"
_VARIABLES = {
    "PYTHONUNBUFFERED": "1",
    "VLLM_SERVER_DEV_MODE": "1",  # For /reset_prefix_cache and /collective_rpc.
    "VLLM_ENGINE_READY_TIMEOUT_S": "86400",  # It includes the wait for the card.
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "3600",
    "VLLM_API_KEY": "",
}
_COMPILED = b"during inference"  # In vLLM's warning of a late compile.


class QueuedServer:
    """Starts at once, but leaves the card alone until `take_turn`."""

    def __init__(
        self, side: Side, model: str, stock_site: Path | None, log: Path, folder: Path
    ) -> None:
        self.side, self._folder, self._started = side, folder, time.time()
        folder.mkdir()
        with socket.create_server((_HOST, 0)) as listener:
            port = listener.getsockname()[1]
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *side.flags]
        command += ["--worker-cls=benchmarks.serve.worker.QueuedWorker"]
        environment = side_environment("ours" if side.base == "ours" else "stock", stock_site)
        environment |= _VARIABLES | {turns.FOLDER: str(folder), turns.OWNER: str(os.getpid())}
        with log.open("wb") as output:
            process = subprocess.Popen(
                [*command, f"--host={_HOST}", f"--port={port}"],
                env=environment | side.variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self.http = Server(f"http://{_HOST}:{port}", process, log)

    def is_running(self) -> bool:
        return self.http.process.poll() is None

    def is_importing(self) -> bool:
        return self.is_running() and not (self._folder / turns.WAITING).exists()

    def take_turn(self, timeout: float) -> dict[str, Any]:
        """Returns once it is ready, with the card, the versions and the times of its start."""
        (self._folder / turns.GO).touch()
        self.http.wait_until_ready(timeout)
        card, waiting = self._folder / turns.CARD, self._folder / turns.WAITING
        return json.loads(card.read_text()) | {
            "import_seconds": round(waiting.stat().st_mtime - self._started, 1),
            "load_seconds": round(time.time() - card.stat().st_mtime, 1),
        }

    def compiles(self) -> tuple[int, float]:
        """Changes when a kernel compiles: vLLM warns of some, and the rest run a compiler."""
        times = [process.cpu_times() for process in self._processes()]
        helpers = sum(spent.children_user + spent.children_system for spent in times)
        return self.http.log.read_bytes().count(_COMPILED), helpers

    def _processes(self) -> list[psutil.Process]:
        if not self.is_running():
            return []
        root = psutil.Process(self.http.process.pid)
        return [root, *root.children(recursive=True)]

    def stop(self) -> None:
        """Without ceremony, since the next server is waiting."""
        if self._folder.exists():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.http.process.pid, signal.SIGKILL)
            self.http.process.wait()
            shutil.rmtree(self._folder)
