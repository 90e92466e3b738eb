"""All or nothing: a fault at every write, real kills, a real write limit, and two runs at once."""

import compileall
import errno
import itertools
import os
import resource
import shutil
import signal
import stat
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.install.faults import Killed, fault_at, read_only, watching_writes, written_paths
from tests.install.sites import (
    FIX,
    FIXED_CORE,
    NEIGHBOUR_FIX,
    RECORD,
    RELEASE,
    STOCK,
    fingerprint,
    record_rows,
    run_python,
    write_neighbour,
    write_wheel,
)
from tests.kit.builders import unified, write_files
from vllm_graft.errors import GraftError
from vllm_graft.install import transaction
from vllm_graft.runtime.layout import JOURNAL_FILE

KILL_AFTER_CORE = """
import os, signal, sys
from vllm_graft.cli import main
replaced = []
def audit(event, args):
    if event == "os.rename":
        if any(path.endswith("core.py") for path in replaced):
            os.kill(os.getpid(), signal.SIGKILL)
        replaced.append(str(args[1]))
sys.addaudithook(audit)
main(sys.argv[1:])
"""


@pytest.fixture
def kit(bench, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # Most of the time, and no fault's.
    compileall.compile_file(bench.site / "vllm/core.py", quiet=1)
    (bytecode,) = bench.site.rglob("*.pyc")
    write_files(bench.site, {RECORD: f"{bench.read(RECORD)}{bytecode.relative_to(bench.site)},,\n"})
    added = unified("vllm/extra/new.py", None, "NEW = 1\n")
    deleted = unified("vllm/lonely/only.py", "ONLY = 1\n", None)
    write_neighbours(bench.site)
    beside = NEIGHBOUR_FIX + unified("flashinfer/extra/new.py", None, "NEW = 1\n")
    beside += unified("flashinfer/jit/old.py", "OLD = 1\n", None)
    return bench.add({"patches/a.patch": FIX + added + deleted, "patches/b.patch": beside})


def write_neighbours(site):
    return write_wheel(write_neighbour(site), "3.6", {"triton/__init__.py": "A = 1\n"}, "triton")


def modules(tree: dict) -> dict:
    """The part of a fingerprint that decides what vLLM does."""
    return {p: v for p, v in tree.items() if p.endswith(".py") and "_graft" not in p}


def graft(kit, *launcher: str, **options) -> subprocess.Popen:
    command = [sys.executable, *launcher, "apply", "--kit", kit.kit, "--site", kit.site]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, **pipes, **options)


def kill_halfway(kit) -> None:
    process = graft(kit, "-c", KILL_AFTER_CORE)
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    assert kit.read("vllm/core.py") == FIXED_CORE


def trials(kit, tmp_path, command):
    """For each write in turn: its number, with the site put back, and the two whole trees."""
    start = shutil.copytree(kit.site, tmp_path / "start")
    before = fingerprint(kit.site)
    command()
    after = fingerprint(kit.site)
    for write in itertools.count():
        shutil.rmtree(kit.site)
        shutil.copytree(start, kit.site)
        yield write, before, after


@pytest.mark.parametrize(
    ("scenario", "kind"),
    [
        *itertools.product(["first apply", "another kit", "revert"], ["kill", "full"]),
        ("another kit", "denied"),
    ],
)
def test_a_fault_at_any_write_leaves_a_tree_that_is_or_becomes_whole(kit, tmp_path, scenario, kind):
    if scenario != "first apply":
        kit.apply()
        kit.add({"patches/a.patch": FIX.replace("50", "51")})
        kit.add({"patches/b.patch": unified("triton/__init__.py", "A = 1\n", "A = 2\n")})
    command = kit.revert if scenario == "revert" else kit.apply
    for write, before, after in trials(kit, tmp_path, command):
        succeeded = False
        with fault_at(write, kind) as fault, suppress(Killed, GraftError):
            succeeded = command().changed
        if not fault.struck:
            break
        found = fingerprint(kit.site)
        assert not succeeded or found == after, f"write {write}"
        if modules(found) not in (modules(before), modules(after)):
            assert kind == "kill"
            assert "half applied" in run_python(kit.site, "import vllm").stderr
        transaction.recover(kit.site, force=False)
        assert fingerprint(kit.site) in (before, after), f"write {write}"
    assert write > 15


@pytest.mark.parametrize("scenario", ["apply", "revert"])
def test_any_one_read_only_file_or_folder_leaves_a_whole_tree(kit, tmp_path, scenario):
    if scenario == "revert":
        kit.apply()
    command, existing, written = getattr(kit, scenario), set(kit.site.rglob("*")), set()

    def observed():
        with watching_writes(lambda event, args: written.update(written_paths(event, args))):
            command()

    for number, before, after in trials(kit, tmp_path, observed):
        obstacles = sorted(written & existing)
        if number == len(obstacles):
            break
        with read_only(obstacles[number]), pytest.raises(GraftError, match="cannot write"):
            command()
        assert fingerprint(kit.site) == before, obstacles[number]
        assert before != after
    assert {kit.site / RECORD, kit.site / "vllm/core.py", kit.site / "vllm"} < set(obstacles)
    assert kit.site / "flashinfer_python-0.6.dist-info/RECORD" in obstacles


@pytest.mark.parametrize("scenario", ["apply", "revert"])
def test_a_kill_during_recovery_is_recovered_too(kit, tmp_path, scenario):
    def recover():
        transaction.recover(kit.site, force=False)

    if scenario == "revert":
        kit.apply()
    whole = fingerprint(kit.site)
    take = transaction._take

    def take_all_but_the_last(site, entry):
        if entry.path == RECORD and entry.number:
            raise Killed
        take(site, entry)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(transaction, "_take", take_all_but_the_last)
        patch.setattr(transaction, "recover", lambda site, force: None)
        getattr(kit, scenario)()
    for write, _, _ in trials(kit, tmp_path, recover):
        with fault_at(write, "kill") as fault, suppress(Killed):
            recover()
        recover()
        assert fingerprint(kit.site) == whole, f"write {write}"
        if not fault.struck:
            break
    assert write > 15


def test_after_sigkill_vllm_refuses_to_start_and_the_next_apply_recovers(kit):
    kill_halfway(kit)
    assert "graft apply --site" in run_python(kit.site, "import vllm").stderr
    assert kit.status().state == "interrupted"
    assert "interrupted" in str(kit.refusal("pin"))
    kit.apply()
    assert kit.status().state == "applied"
    assert run_python(kit.site, "import vllm.extra.new").returncode == 0


def test_recovery_does_not_discard_an_edit_made_after_the_crash(kit):
    kill_halfway(kit)
    write_files(kit.site, {"vllm/core.py": "MINE = 1\n"})
    with pytest.raises(GraftError, match="recovery would discard the edit"):
        kit.apply()
    assert kit.read("vllm/core.py") == "MINE = 1\n"
    kit.apply(force=True)
    assert kit.read("vllm/core.py") == FIXED_CORE


def test_a_reinstall_after_a_crash_is_not_rolled_back(kit, tmp_path):
    kill_halfway(kit)
    for path, _, _ in record_rows(kit.site):
        (kit.site / path).unlink(missing_ok=True)
    write_wheel(kit.site)
    assert not kit.revert().changed
    files = {p: v for p, v in fingerprint(kit.site).items() if v[1]}
    stock = fingerprint(write_neighbours(write_wheel(tmp_path / "new")))
    assert files == {p: v for p, v in stock.items() if v[1]}


def test_an_upgrade_that_overwrites_a_crashed_tree_is_not_rolled_back(kit):
    kill_halfway(kit)
    shutil.rmtree(kit.site / f"vllm-{RELEASE}.dist-info")
    newer = STOCK | {"vllm/core.py": "NEWER = 1\n"}
    write_wheel(kit.site, "2.0.0", newer)
    kit.revert()
    assert {path: kit.read(path) for path in newer} == newer
    assert [p.name for p in kit.site.glob("vllm-*.dist-info")] == ["vllm-2.0.0.dist-info"]
    assert not (kit.site / "vllm/_graft").exists()


@pytest.mark.parametrize(
    ("journal", "cause"),
    [
        ('{"format": 3}', "has format 3"),
        ('{"format": 1, "steps": []}', "damaged"),
        ('{"format":1,"steps":[{"number":0,"path":"../a","sha256":"","existed":0}]}', "damaged"),
    ],
)
def test_a_journal_that_cannot_be_trusted_is_left_alone(kit, journal, cause):
    kill_halfway(kit)
    write_files(kit.site, {JOURNAL_FILE: journal})
    assert cause in str(kit.refusal())


def test_data_that_the_disk_refuses_only_at_the_sync_changes_nothing(kit, monkeypatch):
    def refuse_files(descriptor):
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    monkeypatch.setattr(os, "fsync", refuse_files)
    assert "free some space" in kit.refusal().problems[0].hint


def test_a_write_that_the_kernel_cuts_short_changes_nothing(kit):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    stock = fingerprint(kit.site)
    process = graft(kit, "-B", "-m", "vllm_graft", preexec_fn=limit_file_size)
    assert "free some space" in process.communicate()[1]
    assert process.returncode == 1
    assert fingerprint(kit.site) == stock


def test_two_runs_at_once_take_turns(kit):
    with transaction.locked(kit.site, shared=False, on_wait=pytest.fail):
        runs = [graft(kit, "-m", "vllm_graft") for _ in range(2)]
        for run in runs:
            assert "waiting for another run" in run.stderr.readline()
    verdicts = sorted(run.communicate()[0].splitlines()[-1].split()[0] for run in runs)
    assert verdicts == ["Already", "Applied"]
    assert kit.status().state == "applied"


def test_a_run_that_waited_behind_a_killed_one_recovers(kit):
    with transaction.locked(kit.site, shared=True, on_wait=pytest.fail):
        doomed = graft(kit, "-c", KILL_AFTER_CORE)
        assert "waiting" in doomed.stderr.readline()
    doomed.communicate()
    with transaction.locked(kit.site, shared=False, on_wait=pytest.fail):
        runs = [graft(kit, "-m", "vllm_graft") for _ in range(2)]
        assert all("waiting" in run.stderr.readline() for run in runs)
    assert sorted("recovering" in run.communicate()[1] for run in runs) == [False, True]
    assert kit.status().state == "applied"
