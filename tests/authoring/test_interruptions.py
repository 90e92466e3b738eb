"""A full disk or a kill at each write of add, capture and rebase loses nothing."""

import errno
import itertools
import os
import shutil

import pytest

from tests.authoring.upgrades import MODEL, NEW, applied, core, fix
from tests.install.sites import RELEASE, fingerprint
from tests.kit.builders import write_files
from vllm_graft.authoring import kit_files
from vllm_graft.kit.folders import KIT_JOURNAL

PATH = "vllm/core.py"
UPSTREAM = {PATH: core(5, 9, to="5"), MODEL: "OURS = 1\n"}
RESOLVED = core(9, to="5").replace("return 5\n", "return 550\n")


def run_until(graft, words, fatal_call, fault):
    """Run in a child whose `fatal_call`th write fails. Returns whether it got that far."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (10, 11), "the command raised"
        return status == 11
    calls, status = itertools.count(1), 1

    def guarded(real):
        def call(*args, **options):
            if next(calls) == fatal_call:
                if fault == "kill":
                    os._exit(11)
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(*args, **options)

        return call

    try:
        kit_files.replace_file = guarded(kit_files.replace_file)
        os.replace, os.fsync = guarded(os.replace), guarded(os.fsync)
        graft(*words)
        status = 10 + (next(calls) > fatal_call)
    finally:
        os._exit(status)


@pytest.fixture(params=["kill", "full disk"])
def at_each_write(request, bench, graft, tmp_path):
    """Yields after each failure, and restores the kit and the install for the next."""

    def failures(*words):
        folders = {bench.kit: tmp_path / "saved kit", bench.site: tmp_path / "saved site"}
        for folder, saved in folders.items():
            shutil.copytree(folder, saved)
        for number in itertools.count(1):
            if not run_until(graft, words, number, request.param):
                assert number > 4
                return
            yield request.param
            for folder, saved in folders.items():
                shutil.rmtree(folder)
                shutil.copytree(saved, folder)

    return failures


def test_add(bench, graft, at_each_write, tmp_path):
    bench.add({"patches/z.patch": fix(1), "patches/series": "# ours\nz.patch\n"})
    source, before = write_files(tmp_path, {"a.patch": fix(5)}) / "a.patch", fingerprint(bench.kit)
    for fault in at_each_write("add", source):
        assert fault == "kill" or fingerprint(bench.kit) == before
        assert graft("add", source).code == 0
        assert (bench.kit / "patches/series").read_text() == "# ours\nz.patch\na.patch\n"
        assert fingerprint(bench.kit).keys() - before.keys() == {"patches/a.patch", "graft.lock"}


def test_recovery_leaves_what_someone_has_built_on(bench, graft, at_each_write, tmp_path):
    bench.add({"patches/z.patch": fix(1)})
    source = write_files(tmp_path, {"a.patch": fix(5)}) / "a.patch"
    for _ in at_each_write("add", source):
        bench.add({"patches/a.patch": fix(9), "patches/series": "a.patch\nz.patch\n"})
        assert "--replace" in graft("add", source).err
        assert (bench.kit / "patches/a.patch").read_text() == fix(9)


@pytest.mark.parametrize("name", ["fix", pytest.param("new", marks=pytest.mark.slow)])
def test_capture(bench, graft, release, at_each_write, name):
    stock = fingerprint(bench.site)
    bench.add({"patches/fix.patch": fix(5)}).apply()
    release({}, RELEASE)
    edits = {PATH: core(5, 9), MODEL: "x = 1\n"}
    write_files(bench.site, edits)
    for _ in at_each_write("capture", name):
        assert {path: bench.read(path) for path in edits} == edits
        run = graft("capture", name)
        assert run.code == 0 or "no edits" in run.err
        assert bench.status().state == "applied"
        assert {path: bench.read(path) for path in edits} == edits
        bench.revert()
        assert fingerprint(bench.site) == stock


@pytest.mark.parametrize("second_stop", [False, True])
def test_rebase(bench, graft, release, at_each_write, tmp_path, needs_git, second_stop):
    kit = {"patches/1.patch": fix(5), f"vendor_overrides/{MODEL}": "OURS = 1\n"}
    bench.add(kit | {"patches/2.patch": fix(9) if second_stop else fix(1)}).pin()
    graft("rebase", release(UPSTREAM))
    write_files(bench.kit / ".graft-rebase", {PATH: RESOLVED})
    sites = (tmp_path / f"site {number}" for number in itertools.count())

    def result(version, changed):
        return (applied(bench.kit, next(sites), version, changed) / PATH).read_text()

    for _ in at_each_write("rebase", "--continue"):
        if (bench.kit / KIT_JOURNAL).exists():
            assert "has not finished writing" in str(bench.refusal())
        graft("rebase", "--continue")
        if second_stop:
            assert graft("rebase", "--skip").code == 0
        assert "return 550" in result(NEW, UPSTREAM)
        assert "return 50" in result(RELEASE, {})
