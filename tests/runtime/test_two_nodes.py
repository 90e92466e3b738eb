"""Two installs of real vLLM as two machines, on loopback."""

import json
import re

import pytest

from tests.runtime.nodes import MANAGED_FILE, free_port, node
from vllm_graft.cli import main

pytestmark = [pytest.mark.vllm(">=0.22.1"), pytest.mark.slow]


def node_fixture(value):
    @pytest.fixture(scope="module")
    def fixture(tmp_path_factory):
        with node(tmp_path_factory.mktemp("node"), value) as started:
            yield started

    return fixture


head, same, other, stock = map(node_fixture, (1, 1, 2, None))


def one_engine_each() -> tuple[list[str], list[str]]:
    """The arguments of the first machine and the second."""
    both = [
        *("--data-parallel-size=2", "--data-parallel-size-local=1"),
        *("--data-parallel-address=127.0.0.1", f"--data-parallel-rpc-port={free_port()}"),
    ]
    return [*both, "--api-server-count=1"], [*both, "--headless", "--data-parallel-start-rank=1"]


def one_worker_each() -> tuple[list[str], list[str]]:
    both = [
        *("--tensor-parallel-size=2", "--nnodes=2"),
        *("--master-addr=127.0.0.1", f"--master-port={free_port()}"),
    ]
    return both, [*both, "--headless", "--node-rank=1"]


def test_status_lists_every_engine(head, same, capsys):
    first, second = one_engine_each()
    with same.start(*second), head.serve(*first, "--api-server-count=2") as server:
        assert server.complete([1, 2, 3], max_tokens=2)["finish_reason"] == "length"
        assert main(["status", "--url", server.url, "--json"]) == 0
    processes = json.loads(capsys.readouterr().out)["processes"]
    assert [(p["role"], p["engine"], p["digest"]) for p in processes[1:]] == [
        (role, engine, head.digest) for engine in (0, 1) for role in ("engine", "worker")
    ]


@pytest.mark.parametrize(
    ("layout", "named"),
    [(one_engine_each, "engine 1"), (one_worker_each, "worker rank 1 of engine 0")],
)
class TestTheStartStops:
    def test_for_another_kit(self, head, other, layout, named):
        first, second = layout()
        with other.start(*second), head.start(*first) as job:
            log = job.output(1)
        assert re.search(rf"{named} on \S+ runs kit {other.digest}, .* in {MANAGED_FILE}\.", log)

    def test_for_no_kit(self, head, stock, layout, named):
        first, second = layout()
        with stock.start(*second), head.start(*first) as job:
            assert f"{named} runs no kit" in job.output(1)


def test_the_workers_of_an_moe_model_compare_across_engines(head, stock):
    first, second = one_engine_each()
    with stock.start(*second, experts=4), head.start(*first, experts=4) as job:
        log = job.output(1)
    assert re.search("worker rank 0 of engine 0 .* worker rank 0 of engine 1 runs no kit", log)
    assert "Loading model" not in log


def test_a_worker_refuses_a_first_machine_with_no_kit(head, stock):
    first, second = one_worker_each()
    with stock.start(*first), head.start(*second) as job:
        assert "worker rank 0 of engine 0 runs no kit" in job.output(1)
