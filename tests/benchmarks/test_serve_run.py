"""`python -m benchmarks serve` on real servers."""

import json
import subprocess
import sys

import pytest

from scripts.harness import host
from tests.benchmarks.small_model import FLAGS, write_small_model

pytestmark = [pytest.mark.slow, pytest.mark.vllm(">=0.35.0")]


def bench(path, *arguments):
    command = [sys.executable, "-m", "benchmarks", "serve", "--json", path, *arguments]
    status = subprocess.run(command).returncode
    return status, {server["side"]: server for server in json.loads(path.read_text())["servers"]}


@pytest.mark.gpu
def test_the_whole_model_answers_an_image_a_schema_and_sampled_requests(tmp_path):
    only = ("--sides", "ours", "--drafts", "0", "--rows", "answers")
    status, servers = bench(tmp_path / "serve.json", *only)
    ours = servers["ours"]
    assert (status, ours["failures"]) == (0, {})
    assert ours["flags"] == ["--load-format=dummy"]
    assert ours["variables"] == {"VLLM_GRAFT_KERNELS": "require"}
    assert set(ours["checks"]["answers"]["schema_answer"]) == {"colour", "is_bright"}
    (worker,) = (process for process in ours["graft"]["processes"] if process["role"] == "worker")
    assert any(kernel["in_use"] for kernel in worker["kernels"])


@pytest.mark.skipif(host.device() != "cpu", reason="the small model is for a CPU")
def test_a_side_that_cannot_start_costs_the_others_nothing(tmp_path):
    status, servers = bench(
        tmp_path / "serve.json",
        *("--model", write_small_model(tmp_path / "model"), "--random-weights", "--shrink", "100"),
        *("--sides", "ours", "--variant", "broken=stock --no-such-flag", "--drafts", "0"),
        *("--rows", "chat-2", "first-700", "answers", "--trace", "chat-1", "--", *FLAGS),
    )
    ours = servers["ours"]
    assert (status, list(servers["broken"]["failures"]), ours["failures"]) == (1, ["start"], {})
    assert "--no-such-flag" in (tmp_path / servers["broken"]["log"]).read_text()
    assert ours["rows"]["chat-2"]["requests"] == 8
    assert ours["rows"]["first-700"]["first_token_ms"]["median"] > 0
    assert ours["cache_tokens"] > 0 and ours["graft"]["digest"]
    assert ours["traces"]["chat-1"]["with prompts"]["steps"] == 3
    assert ours["traces"]["chat-1"]["decode"]["kernels"]
