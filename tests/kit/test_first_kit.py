"""The kit and the lock that graft 0.1 shipped mean today what they meant to its own code."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SOURCES = Path(__file__).parents[2] / "src"
READ = """
import json, sys
from pathlib import Path
from vllm_graft.kit import read_kit
from vllm_graft.kit.lock import read_pins
kit = read_kit(Path(sys.argv[1]))
changes = {r: [(c.name, c.sha256) for c in kit.changes_for(r)] for r in sorted(kit.releases)}
print(json.dumps([changes, sorted(read_pins(kit.root).items())]))
"""


def test_both_read_the_same_changes_in_the_same_order(tmp_path):
    command = ["git", "-C", SOURCES.parent, "archive", "ed1b2bf"]
    archive = shutil.which("git") and subprocess.run(command, capture_output=True).stdout
    if not archive:
        pytest.skip("needs the repository's history")
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive, check=True)
    # A shared diff with the name of a release's, which then applied beside it.
    shutil.copy(tmp_path / "patches/0.35.0/conv-padding.patch", tmp_path / "patches")

    def read(sources):
        environment = os.environ | {"PYTHONPATH": str(sources)}
        command = [sys.executable, "-S", "-c", READ, tmp_path]
        return json.loads(subprocess.check_output(command, env=environment))

    then = read(tmp_path / "src")
    assert (len(then[0]["0.35.0"]), read(SOURCES)) == (19, then)
