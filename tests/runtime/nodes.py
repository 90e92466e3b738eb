"""Separate installs of real vLLM on the CPU, each of which starts many servers for one import."""

import contextlib
import importlib.metadata
import importlib.util
import json
import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest

from scripts.harness import host
from scripts.harness.server import SMALL_SERVER, Server
from tests.install.sites import copy_real_wheel
from tests.kit.builders import unified, write_files
from tests.proofs.model_configs import write_config
from vllm_graft import install as engine
from vllm_graft.kit import read_kit

MANAGED_FILE = "vllm/users_module.py"
TIMEOUT = 900


def starts_only() -> bool:
    """0.10.1.1 has no CPU extension here. Its servers start, with no warm-up, but cannot run."""
    return importlib.metadata.version("vllm").startswith("0.10.")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Job:
    """One start of vLLM. It stands in for the process of a `Server`."""

    def __init__(self, replies, log: Path) -> None:
        self._replies, self.log = replies, log
        self.pid = int(replies.readline())
        self.returncode = None

    def poll(self, timeout: float = 0) -> int | None:
        if self.returncode is None and select.select([self._replies], [], [], timeout)[0]:
            self.returncode = int(self._replies.readline())
        return self.returncode

    def output(self, status: int) -> str:
        """The log, once the job has ended by itself with this status."""
        assert self.poll(TIMEOUT) == status, self.log.read_text()[-6000:]
        return self.log.read_text()

    def stop(self) -> None:
        for stop in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, stop)
            self.poll(30)


class Install:
    """An install with a user's kit, whose one module holds `value`, or with no kit."""

    def __init__(self, root: Path, value: int | None) -> None:
        if host.device() != "cpu" or not (
            starts_only() or importlib.util.find_spec("vllm._C_AVX2")
        ):
            pytest.skip("runs several workers on vLLM's CPU extension")
        self.root, self.site, self.kit = root, copy_real_wheel(root / "site"), root / "kit"
        self.digest = None
        if value is not None:
            diff = unified(MANAGED_FILE, None, f"VALUE = {value}\n")
            write_files(self.kit, {"patches/a.diff": diff})
            self.digest = self.apply()

    def apply(self) -> str:
        install = engine.install_at(self.site)
        return engine.apply(install, read_kit(self.kit), print, force=True).plan.digest


class Node:
    """Starts vLLM from an install."""

    def __init__(self, install: Install, **environment: str) -> None:
        self._root, self._jobs = install.root, 0
        self.site, self.kit, self.digest = install.site, install.kit, install.digest
        self.apply = install.apply
        variables = os.environ | environment | {"PYTHONPATH": str(self.site), "HF_HUB_OFFLINE": "1"}
        if starts_only():
            variables |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "all|all"}
            del variables["CUDA_VISIBLE_DEVICES"]  # Its worker imports only without real Triton.
        self._process = subprocess.Popen(
            [sys.executable, "-u", Path(__file__).with_name("node_main.py")],
            env=variables | {"VLLM_PLUGINS": "", "VLLM_GRAFT_KERNELS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )

    @contextlib.contextmanager
    def start(
        self,
        *arguments: str,
        command="serve",
        experts=0,
        sabotage=None,
        start_method="fork",
        **environment,
    ) -> Iterator[Job]:
        self._jobs += 1
        log = self._root / f"{self._jobs}.log"
        log.touch()
        model = write_config(self._root, experts=experts)
        common = [model, *SMALL_SERVER, "--load-format=dummy", "--skip-tokenizer-init"]
        common.append('--hf-overrides={"vocab_size": 64}')  # Sampling is interpreted.
        if starts_only():
            common = [word for word in common if not word.startswith("--kv-cache-memory")]
        if command == "serve":
            common += ["--host=127.0.0.1", f"--port={free_port()}"]
        request = {
            "command": command,
            "arguments": [*common, *arguments],
            "sabotage": sabotage,
            "start_method": start_method,
            "environment": environment,
            "log": str(log),
        }
        self._process.stdin.write(json.dumps(request).encode() + b"\n")
        job = Job(self._process.stdout, log)
        try:
            yield job
        finally:
            job.stop()
            if sabotage:
                self.apply()

    @contextlib.contextmanager
    def serve(self, *arguments: str, **options) -> Iterator[Server]:
        port = free_port()
        with self.start(*arguments, f"--port={port}", **options) as job:
            server = Server(f"http://127.0.0.1:{port}", job, job.log)
            server.wait_until_ready(TIMEOUT)
            yield server

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


def node(root: Path, value: int | None) -> contextlib.closing[Node]:
    return contextlib.closing(Node(Install(root, value)))
