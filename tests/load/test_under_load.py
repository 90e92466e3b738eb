"""One real server on the CPU, under the load driver. The later tests damage it, in order."""

import dataclasses
import importlib.util
import os
import signal
import time
import urllib.error
import urllib.request

import pytest

from tests.proofs.support import cpu_only
from vllm_graft.cli.server_client import ask_server

pytestmark = [
    *(pytest.mark.vllm(">0.22.1"), pytest.mark.slow, cpu_only),
    # OpenAI has retired the completions API. vLLM has not, and only it takes token ids.
    pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning"),
]

servers = pytest.importorskip("benchmarks.load.servers", reason="needs vLLM's dependencies")
from benchmarks.load.driver import drive  # noqa: E402

SHORT = dataclasses.replace(servers.TINY_LOAD, requests=10, max_prompt=8, max_output=2)


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    if importlib.util.find_spec("vllm._C_AVX2") is None:
        pytest.skip("needs vLLM's CPU extension")
    extension = "--worker-extension-cls=tests.load.faulty_worker.Faults"
    with servers.tiny_server(tmp_path_factory.mktemp("load"), extension) as server_and_gauges:
        yield server_and_gauges


def health(server) -> int | None:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"{server.url}/health", timeout=30) as response:
            return response.status
    except urllib.error.HTTPError as error:
        return error.code
    except OSError:
        return None


def test_nothing_fails_turns_nan_or_grows(started):
    server, gauges = started
    report = drive(server.url, servers.TINY_LOAD, gauges)
    print(report)
    assert report.faults() == []
    assert report.completed + report.cancelled == servers.TINY_LOAD.requests
    assert report.cancelled > 0 and report.preemptions > 0
    assert report.prompt_lengths[0] == 1 and report.prompt_lengths[1] > 256  # Two chunks.
    assert {1, 2, 3} <= set(report.running_at_once)


def test_the_driver_finds_a_leak_and_nan(started):
    server, gauges = started

    def leak_and_measure():
        servers.call_worker(server, "leak")
        return gauges["host"]()

    servers.call_worker(server, "poison")
    report = drive(server.url, SHORT, {"host": leak_and_measure})
    assert report.bad_logprobs == report.tokens > 0
    assert any(fault.startswith("host memory grew") for fault in report.faults())


def test_killing_a_worker_fails_the_health_check(started):
    server, _ = started
    processes = {process["role"]: process["pid"] for process in ask_server(server.url)["processes"]}
    assert len(set(processes.values())) == 3
    assert health(server) == 200
    os.kill(processes["worker"], signal.SIGKILL)
    killed = time.monotonic()
    while (status := health(server)) == 200:
        assert time.monotonic() < killed + 120
        time.sleep(0.1)
    print(f"/health gave {status} after {time.monotonic() - killed:.1f} s")
    assert status in (503, None)
    server.process.wait(120)
