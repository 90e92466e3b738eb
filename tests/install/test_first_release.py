"""What graft 0.1 stored is still read, finished and reverted. Its own code writes it here."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.authoring.upgrades import NEW, build_wheel, core, files_with, fix
from tests.install.sites import (
    FIX,
    NEIGHBOUR_FIX,
    RELEASE,
    fingerprint,
    run_python,
    untrue_rows,
    write_neighbour,
    write_wheel,
)
from tests.kit.builders import EXTENDING_OVERRIDE, unified, write_files
from vllm_graft.cli import main
from vllm_graft.runtime.layout import JOURNAL_FILE, STATE_FILE, STATE_FORMAT

FIRST_RELEASE = "ed1b2bf"
KIT = {
    "patches/a.patch": FIX.replace("@@ -19,7 +19,7", "@@ -9,7 +9,7"),
    "patches/b.patch": unified("vllm/extra/new.py", None, "NEW = 1\n")
    + unified("vllm/lonely/only.py", "ONLY = 1\n", None),
    "vendor_overrides/vllm/config/model.py": EXTENDING_OVERRIDE,
}
KILL_AT_RENAME = """
import os, signal, sys
from vllm_graft.cli import main
target = sys.argv.pop(1)
def audit(event, args):
    if target and event in ("os.rename", "os.remove") and target in f"{event} {args[:2]}":
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(audit)
raise SystemExit(main(sys.argv[1:]))
"""


@pytest.fixture(scope="module")
def old_sources(tmp_path_factory):
    folder, root = tmp_path_factory.mktemp("first-release"), Path(__file__).parents[2]
    command = ["git", "-C", root, "archive", FIRST_RELEASE, "src"]
    archive = shutil.which("git") and subprocess.run(command, capture_output=True).stdout
    if not archive:
        pytest.skip("needs the repository's history")
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder / "src"


@pytest.fixture
def old_graft(bench, old_sources):
    def run(*words, killed_at=""):
        options = ["--kit", bench.kit, "--site", bench.site]
        command = [sys.executable, "-S", "-c", KILL_AT_RENAME, killed_at, *words, *options]
        environment = os.environ | {"PYTHONPATH": str(old_sources)}
        return subprocess.run(command, env=environment, cwd=bench.site.parent).returncode

    return run


@pytest.fixture
def stock(bench, old_graft):
    bench.add(KIT)
    assert old_graft("pin") == 0
    return fingerprint(write_neighbour(bench.site))


def test_its_install_is_read_and_reverted(bench, old_graft, stock):
    assert old_graft("apply") == 0
    assert json.loads(bench.read(STATE_FILE))["format"] == 1
    found = bench.status()
    assert found.state == "outdated" and {change.state for change in found.changes} == {"applied"}
    assert {file.state for file in found.files} == {"ok"}
    assert len(bench.revert().removed) == len(KIT)
    assert fingerprint(bench.site) == stock


def test_its_install_takes_a_new_kit(bench, old_graft, stock):
    assert old_graft("apply") == 0
    assert not bench.add({"patches/c.patch": NEIGHBOUR_FIX}).apply().removed
    assert json.loads(bench.read(STATE_FILE))["format"] == STATE_FORMAT
    assert run_python(bench.site, "import vllm.config.model").returncode == 0
    assert not untrue_rows(bench.site)
    patched = fingerprint(bench.site)
    assert old_graft("revert") == 1 and fingerprint(bench.site) == patched
    bench.revert()
    assert fingerprint(bench.site) == stock


@pytest.mark.parametrize("command", ["apply", "revert"])
@pytest.mark.parametrize("moment", ["/RECORD'", "vllm/core.py'", "only.py'", "journal.json', -1"])
def test_its_killed_transaction_is_finished(bench, old_graft, stock, tmp_path, command, moment):
    if command == "revert":
        assert old_graft("apply") == 0
    assert old_graft(command, killed_at=moment) == -signal.SIGKILL
    assert json.loads(bench.read(JOURNAL_FILE))["format"] == 1
    assert bench.status().state == "interrupted"
    killed = shutil.copytree(bench.site, tmp_path / "killed")
    bench.revert()
    assert fingerprint(bench.site) == stock
    bench.site = killed
    bench.apply()
    assert bench.status().state == "applied" and not untrue_rows(bench.site)
    bench.revert()
    assert fingerprint(bench.site) == stock


@pytest.mark.parametrize("step", ["--continue", "--abort"])
def test_its_paused_rebase_is_finished_or_given_up(bench, old_graft, tmp_path, monkeypatch, step):
    monkeypatch.setattr("vllm_graft.symbols.seam.runtime_needs", list)  # This is no real vLLM.
    bench.add({f"patches/{RELEASE}/{name}.patch": fix(n) for name, n in (("a", 1), ("b", 5))})
    before, changed = fingerprint(bench.kit), {"vllm/core.py": core(5, to="5")}
    assert old_graft("rebase", build_wheel(tmp_path, NEW, changed)) == 1
    write_files(bench.kit / ".graft-rebase", {"vllm/core.py": core(1).replace("n 5\n", "n 550\n")})
    assert main(["rebase", step, "--kit", str(bench.kit), "--site", str(bench.site)]) == 0
    if step == "--abort":
        assert fingerprint(bench.kit) == before
        return
    bench.apply()
    assert bench.read("vllm/core.py") == core(1, 5)
    bench.site = write_wheel(tmp_path / "new", NEW, files_with(changed))
    stock = fingerprint(bench.site)
    bench.apply()
    assert bench.read("vllm/core.py") == core(1).replace("n 5\n", "n 550\n")
    bench.revert()
    assert fingerprint(bench.site) == stock
