"""A real Ray cluster on loopback, each of whose nodes has its own install of vLLM."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from tests.deploy import tools
from tests.runtime.nodes import TIMEOUT, Install, free_port

# vLLM places Ray's workers by accelerator, and its CPU platform names none. Each node claims one
# of a kind that Ray takes on trust. With no TPU, Ray does not ask Google's metadata service.
_DEVICE = "HPU"
_RESOURCES = {_DEVICE: 1, "TPU": 0}
# Left to pick these, an agent gets 15 s to do so, which a busy machine misses.
_AGENT_PORTS = (
    "dashboard-agent-grpc",
    "dashboard-agent-listen",
    "metrics-export",
    "runtime-env-agent",
)
# Ray reads some of these as it is imported.
VARIABLES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps Ray on loopback.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_DEDUP_LOGS": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "TORCH_COMPILE_DISABLE": "1",  # Tensor parallelism compiles a helper, for minutes.
    # For a busy machine.
    "RAY_worker_niceness": "0",
    "RAY_agent_register_timeout_ms": str(1000 * TIMEOUT),
    "RAY_worker_register_timeout_seconds": str(TIMEOUT),
    "RAY_health_check_failure_threshold": "100",
}


def install_with_ray(root: Path, value: int | None) -> Install:
    install = Install(root, value)
    tools.install(tools.RAY, install.site)
    platform = install.site / "vllm/platforms/cpu.py"
    source = platform.read_text()
    platform.unlink()  # It is a link to the environment's file.
    platform.write_text(f"{source}\nCpuPlatform.ray_device_key = {_DEVICE!r}\n")
    return install


@contextlib.contextmanager
def cluster(head: Install, second: Install) -> Iterator[dict[str, str]]:
    """Yields the variables with which vLLM joins it."""
    port = free_port()
    address = f"127.0.0.1:{port}"
    # A short path, because Ray keeps sockets there.
    with tempfile.TemporaryDirectory(prefix="ray") as folder:
        variables = VARIABLES | {"RAY_TMPDIR": folder, "RAY_AUTH_TOKEN": secrets.token_hex()}
        first = ("--head", f"--port={port}", "--include-dashboard=false", "--no-monitor")
        with _node(head, first, variables), _node(second, [f"--address={address}"], variables):
            yield variables | {"RAY_ADDRESS": address}


@contextlib.contextmanager
def _node(install: Install, arguments, variables: dict[str, str]) -> Iterator[None]:
    import psutil

    command = [
        *(sys.executable, "-u", Path(__file__).with_name("ray_start.py"), *arguments),
        *("--block", "--disable-usage-stats", "--node-ip-address=127.0.0.1", "--num-cpus=1"),
        *("--min-worker-port=0", "--max-worker-port=0"),
        *(f"--{name}-port={free_port()}" for name in _AGENT_PORTS),
        *(f"--object-store-memory={100 * 2**20}", f"--resources={json.dumps(_RESOURCES)}"),
    ]
    log = install.root / "ray.log"
    own = {"PYTHONPATH": str(install.site), "HF_HUB_OFFLINE": "1", "VLLM_PLUGINS": ""}
    with log.open("wb") as output:
        process = psutil.Popen(
            command, env=os.environ | variables | own, stdout=output, stderr=subprocess.STDOUT
        )
    try:
        deadline = time.monotonic() + TIMEOUT
        while "Ray runtime started" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)
        yield
    finally:
        # Ray's workers leave the process group, and `ray stop` would end other clusters too.
        with contextlib.suppress(psutil.NoSuchProcess):
            for member in (*process.children(recursive=True), process):
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()
