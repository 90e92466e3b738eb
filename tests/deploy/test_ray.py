"""Two installs of real vLLM as the two nodes of a Ray cluster."""

import contextlib
import json
import re
import socket

import pytest

from tests.deploy.ray_cluster import VARIABLES, cluster, install_with_ray
from tests.runtime.nodes import MANAGED_FILE, Node
from vllm_graft.cli import main

pytestmark = [pytest.mark.vllm(">0.22.1"), pytest.mark.slow, pytest.mark.network]

ONE_WORKER_EACH = ("--tensor-parallel-size=2", "--distributed-executor-backend=ray")


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return install_with_ray(tmp_path_factory.mktemp("head"), 1)


@pytest.fixture(scope="module")
def head(first):
    with contextlib.closing(Node(first, **VARIABLES)) as started:
        yield started


def test_one_kit_serves_and_status_lists_both_nodes(first, head, tmp_path, capsys):
    import psutil

    second = install_with_ray(tmp_path, 1)
    with cluster(first, second) as joined, head.serve(*ONE_WORKER_EACH, **joined) as server:
        assert server.complete([1, 2, 3], max_tokens=2)["finish_reason"] == "length"
        capsys.readouterr()
        assert main(["status", "--url", server.url, "--json"]) == 0
        workers = json.loads(capsys.readouterr().out)["processes"][2:]
        assert [(w["rank"], w["digest"]) for w in workers] == [(0, head.digest), (1, head.digest)]
        for worker, install in zip(workers, (first, second), strict=True):
            mapped = [region.path for region in psutil.Process(worker["pid"]).memory_maps()]
            assert any(path.startswith(f"{install.site}/") for path in mapped)


def test_another_kit_stops_the_start(first, head, tmp_path):
    other = install_with_ray(tmp_path, 2)
    with cluster(first, other) as joined, head.start(*ONE_WORKER_EACH, **joined) as job:
        log = job.output(1)
    named = r"worker rank 1 of engine 0 on \S+ (will not start, because it )?runs kit"
    assert re.search(rf"{named} {other.digest}, .* in {MANAGED_FILE}\.", log)


def test_no_kit_stops_the_start(first, head, tmp_path):
    stock = install_with_ray(tmp_path, None)
    with cluster(first, stock) as joined, head.start(*ONE_WORKER_EACH, **joined) as job:
        log = job.output(1)
    machine = re.escape(f"rank 1 on {socket.gethostname()} (127.0.0.1)")
    assert re.search(rf"worker rank 1 of engine 0 runs no kit\. .* Ray placed .*{machine}", log)
