"""A user's kit in real vLLM with two workers, and no plugins allowed."""

import json
import re
import urllib.request

import pytest

from tests.runtime.nodes import MANAGED_FILE, node
from vllm_graft.cli import main

pytestmark = pytest.mark.vllm

TWO_WORKERS = "--tensor-parallel-size=2"
KEY = "a-key"


@pytest.fixture(scope="module")
def users(tmp_path_factory):
    with node(tmp_path_factory.mktemp("node"), 1) as users:
        yield users


@pytest.fixture(scope="class")
def server(users):
    with users.serve(TWO_WORKERS, f"--api-key={KEY}") as server:
        yield server


class TestAServer:
    def test_status_lists_every_process(self, users, server, monkeypatch, capsys):
        monkeypatch.setenv("VLLM_API_KEY", KEY)
        assert main(["status", "--url", server.url, "--json", "--kit", str(users.kit)]) == 0
        processes = json.loads(capsys.readouterr().out)["processes"]
        assert [(p["role"], p["engine"], p["rank"], p["digest"]) for p in processes] == [
            ("front end", None, None, users.digest),
            ("engine", 0, None, users.digest),
            ("worker", 0, 0, users.digest),
            ("worker", 0, 1, users.digest),
        ]
        assert len({process["pid"] for process in processes}) == 4
        why_not = {"in_use": False, "detail": "nothing in this kit attaches them"}
        assert processes[3]["kernels"] == [{"kernel": "all kernels", **why_not}]

    @pytest.mark.parametrize("key", ["", "another"])
    def test_the_api_key_guards_the_route(self, server, monkeypatch, capsys, key):
        monkeypatch.setenv("VLLM_API_KEY", key)
        assert main(["status", "--url", server.url]) == 1
        assert "answered 401" in capsys.readouterr().err

    def test_the_gauges_say_the_same(self, users, server):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{server.url}/metrics") as response:
            lines = response.read().decode().splitlines()
        kit = f'graft_kit_info{{digest="{users.digest}"'
        kernel = 'graft_kernel_in_use{detail="nothing in this kit attaches them",engine="0"'
        assert {line for line in lines if line.startswith("graft_")} == {
            f'{kit},engine="",rank="",role="front end"}} 1.0',
            f'{kit},engine="0",rank="",role="engine"}} 1.0',
            *(f'{kit},engine="0",rank="{rank}",role="worker"}} 1.0' for rank in (0, 1)),
            *(f'{kernel},kernel="all kernels",rank="{rank}"}} 0.0' for rank in (0, 1)),
        }


@pytest.mark.vllm(">=0.22.1")
def test_llm_checks_its_engine_and_generates(users):
    with users.start(command="llm") as job:
        log = job.output(0)
    assert "one kit runs everywhere (engines: 1, workers: 1)" in log
    assert "generated 2 tokens" in log


@pytest.mark.parametrize(
    ("sabotage", "start_method", "who"),
    [
        ("edit before the engine", "fork", "engine 0"),
        ("edit before the engine", "spawn", r"process EngineCore\w*"),
        ("edit before the workers", "fork", "worker rank [01] of engine 0"),
        ("edit before the workers", "spawn", "process VllmWorker-[01]"),
    ],
)
def test_a_changed_file_stops_the_start(users, sabotage, start_method, who):
    with users.start(TWO_WORKERS, sabotage=sabotage, start_method=start_method) as job:
        log = job.output(1)
    assert re.search(rf"{who} on \S+ will not start, because {MANAGED_FILE} has changed", log)


def test_a_module_replaced_in_one_worker_stops_the_start(users):
    with users.start(TWO_WORKERS, command="llm", sabotage="replace a module") as job:
        log = job.output(1)
    assert re.search(f"worker rank 1 of engine 0 .* in place of the kit's {MANAGED_FILE}", log)
    assert "worker rank 0 of engine 0" not in log


def test_kernels_cannot_be_required_of_a_kit_that_has_none(users):
    with users.start(command="llm", VLLM_GRAFT_KERNELS="require") as job:
        assert "nothing in this kit attaches them. Remove the cause" in job.output(1)
