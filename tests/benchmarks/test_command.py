"""`python -m benchmarks` with real vLLM. The card, and what a job would time on it, stand in."""

import os
import subprocess
import sys

import pytest

A_JOB_THAT_LOGS = """
from benchmarks import __main__ as command

def experts(options):
    from scripts.harness.standalone import engine_config

    engine_config(options.json.parent, False, {})
    print("a table")
    return {}

command._COMMANDS["experts"] = experts
command.require_hopper = lambda: None
command.report.card = lambda: "H100"
command.main()
"""


@pytest.mark.vllm(">0.22.1")
def test_the_output_holds_the_figures_and_none_of_vllms_log(tmp_path):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("VLLM_LOGGING")}
    command = [sys.executable, "-c", A_JOB_THAT_LOGS, "experts", "--json", tmp_path / "result.json"]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout == "a table\nMeasured on one H100.\n"
    assert "Resolved architecture" in run.stderr
