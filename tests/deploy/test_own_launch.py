"""The launch that deploy/ uses, at one worker a machine, with our own kit on both."""

import contextlib
import json
import os
import signal

import pytest

from tests.runtime.nodes import TIMEOUT, Install, Node, free_port
from vllm_graft.cli import main
from vllm_graft.kit import shipped_kit

pytestmark = [pytest.mark.vllm(">0.22.1"), pytest.mark.slow]


def node_with_our_kit(root):
    install = Install(root, None)
    install.kit = shipped_kit()
    install.digest = install.apply()
    return contextlib.closing(Node(install))


def test_two_machines_serve_with_expert_parallelism_until_a_worker_dies(tmp_path, capsys):
    both = [
        *("--data-parallel-size=2", "--enable-expert-parallel", "--nnodes=2"),
        *(f"--master-port={free_port()}", f"--data-parallel-rpc-port={free_port()}"),
    ]
    first = [*both, "--node-rank=0", "--master-addr=127.0.0.1"]
    second = [*both, "--node-rank=1", "--master-addr=localhost", "--headless"]
    with (
        node_with_our_kit(tmp_path / "first") as head,
        node_with_our_kit(tmp_path / "second") as other,
        other.start(*second, experts=4) as job,
        head.serve(*first, experts=4) as server,
    ):
        assert server.complete([1, 2, 3], max_tokens=2)["finish_reason"] == "length"
        capsys.readouterr()
        assert main(["status", "--url", server.url, "--kit", str(head.kit), "--json"]) == 0
        processes = json.loads(capsys.readouterr().out)["processes"]
        workers = [process for process in processes if process["role"] == "worker"]
        assert [(w["engine"], os.getsid(w["pid"])) for w in workers] == [
            (0, server.process.pid),
            (1, job.pid),
        ]

        os.kill(workers[1]["pid"], signal.SIGKILL)
        assert job.poll(TIMEOUT) is not None
        assert server.process.poll(TIMEOUT) is not None
