"""Changes to the packages that are installed beside vLLM."""

import compileall
import os
import re
import shutil

import pytest

from tests.install.faults import Killed, fault_at, watching_writes
from tests.install.sites import (
    CORE,
    FIX,
    FIXED_CORE,
    NEIGHBOUR,
    NEIGHBOUR_FIX,
    RELEASE,
    STOCK,
    fingerprint,
    record_rows,
    run_python,
    uninstall,
    untrue_rows,
    write_neighbour,
    write_wheel,
)
from tests.kit.builders import EXTENDING_OVERRIDE, unified, write_files

NAME = "flashinfer_python"
DECODE = "flashinfer/decode.py"
OVERRIDE = f"vendor_overrides/{DECODE}"
EVERYTHING = (
    NEIGHBOUR_FIX
    + unified("flashinfer/extra/new.py", None, "NEW = 1\n")
    + unified("flashinfer/jit/old.py", "OLD = 1\n", None)
)
CHECK = "import flashinfer; from vllm._graft.checks import check_process; check_process('a worker')"


@pytest.fixture(autouse=True)
def neighbour(bench, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    write_neighbour(bench.site)


def test_one_diff_changes_two_packages_and_each_record_stays_true(bench):
    compileall.compile_file(bench.site / DECODE, quiet=1)
    (bytecode,) = bench.site.rglob("*.pyc")
    record = f"{NAME}-0.6.dist-info/RECORD"
    write_files(bench.site, {record: f"{bench.read(record)}{bytecode.relative_to(bench.site)},,\n"})
    stock = fingerprint(bench.site)
    bench.add({"patches/a.patch": FIX + EVERYTHING}).apply()
    assert bench.read(DECODE) == bench.read("vllm/core.py") == FIXED_CORE
    assert not bytecode.exists() and not (bench.site / "flashinfer/jit").exists()
    assert not untrue_rows(bench.site) and not untrue_rows(bench.site, name=NAME)
    assert all(row[0].startswith("vllm") for row in record_rows(bench.site))
    assert not bench.apply().changed
    found = bench.status()
    assert found.state == "applied" and "flashinfer.decode" in [f.module for f in found.files]
    bench.revert()
    assert fingerprint(bench.site) == stock


def test_a_neighbour_is_stock_again_once_the_kit_no_longer_changes_it(bench):
    bench.add({"patches/a.patch": FIX}).apply()
    without = fingerprint(bench.site)
    bench.add({"patches/a.patch": FIX + EVERYTHING}).apply()
    bench.add({"patches/a.patch": FIX}).apply()
    assert fingerprint(bench.site) == without


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("flashinfer", "flashinfer"),
        ("a/src/flashinfer", "b/src/flashinfer"),
        ("a/python/flashinfer", "b/python/flashinfer"),
        ("flashinfer.orig", "flashinfer"),
        ("flashinfer.orig/flashinfer", "flashinfer/flashinfer"),
        ("site.orig/flashinfer", "site/flashinfer"),
        ("/usr/lib/python3/dist-packages/flashinfer", "/usr/lib/python3/dist-packages/flashinfer"),
    ],
)
def test_a_diff_may_start_at_the_site_or_in_the_neighbours_repository(bench, old, new):
    diff = NEIGHBOUR_FIX + unified("flashinfer/core.py", "", "NEW = 1\n")
    diff = diff.replace("a/flashinfer", old).replace("b/flashinfer", new)
    bench.add({"patches/a.patch": diff}).apply()
    assert (bench.read(DECODE), bench.read("flashinfer/core.py")) == (FIXED_CORE, "NEW = 1\n")
    assert bench.read("vllm/core.py") == CORE


def test_a_neighbours_tests_are_skipped_and_its_other_files_refused(bench):
    write_wheel(bench.site, "1", {"tests/test_a.py": "A = 1\n"}, "careless")
    tests = unified("tests/test_a.py", "A = 1\n", "A = 2\n")
    (change,) = bench.add({"patches/a.patch": NEIGHBOUR_FIX + tests}).apply().plan.changes
    assert change.notes == ["skipped tests/test_a.py: not part of a wheel"]
    bench.add({"patches/a.patch": NEIGHBOUR_FIX + unified("csrc/a.cu", "a\n", "b\n")})
    assert "csrc/a.cu: this is not part of" in str(bench.refusal())


@pytest.mark.parametrize(
    "beside", [{}, {"vendor_overrides/vllm/new.py": ""}], ids=["alone", "beside vllm/"]
)
def test_an_override_is_pinned_and_runs_without_importing_vllm(bench, beside):
    stock = fingerprint(bench.site)
    bench.add({OVERRIDE: EXTENDING_OVERRIDE, "patches/a.patch": NEIGHBOUR_FIX, **beside})
    assert "no pin" in str(bench.refusal())
    assert [pinned.path for pinned in bench.pin()] == [DECODE]
    bench.apply()
    code = "import sys; from flashinfer import decode as d; print(d.EXTENDED, d.step_5(), "
    assert run_python(bench.site, code + "'vllm' in sys.modules)").stdout == "True 50 False\n"
    for order in ("", "import vllm; "):
        assert run_python(bench.site, order + CHECK).returncode == 0
    assert bench.status().state == "applied" and not untrue_rows(bench.site, name=NAME)
    bench.revert()
    assert fingerprint(bench.site) == stock
    write_neighbour(bench.site, files=NEIGHBOUR | {DECODE: CORE + "MORE = 1\n"})
    assert "changed since it was pinned" in str(bench.refusal())


def test_a_model_of_transformers_cannot_be_extended(bench):
    lazy = "lazy = _LazyModule(__name__, _file, define_import_structure(_file))\n"
    files = {"transformers/models/a/__init__.py": lazy, "transformers/models/a/modeling_a.py": CORE}
    write_wheel(bench.site, "5", files, "transformers")
    bench.add({"vendor_overrides/transformers/models/a/modeling_a.py": EXTENDING_OVERRIDE}).pin()
    assert "make this change a diff" in bench.refusal().problems[0].hint


def test_vllm_refuses_to_start_on_an_edited_or_shadowed_neighbour(bench, tmp_path):
    bench.add({"patches/a.patch": NEIGHBOUR_FIX}).apply()
    other = write_files(tmp_path / "other", NEIGHBOUR)
    shadowed = run_python(bench.site, f"import sys; sys.path.insert(0, '{other}'); {CHECK}")
    assert f"in place of the kit's {DECODE}" in shadowed.stderr
    write_files(bench.site, {DECODE: "A = 1\n"})
    assert f"{DECODE} has changed" in run_python(bench.site, "import vllm").stderr
    assert bench.status().state == "modified"
    assert "edited since" in str(bench.refusal("revert"))


def test_workers_with_one_kit_on_two_versions_of_a_neighbour_do_not_start(bench, tmp_path):
    reports = "from vllm._graft.reports import *; own = checked_report(place('worker', 0, 0)); "
    bench.add({"patches/a.patch": NEIGHBOUR_FIX}).apply()
    first = run_python(bench.site, f"{reports}print(own)").stdout.strip()
    compare = f"{reports}require_same_kit(own, [{first}])"
    assert run_python(bench.site, compare).returncode == 0
    bench.site = write_neighbour(write_wheel(tmp_path / "other"), "0.7")
    bench.apply()
    assert f"runs it on {NAME} 0.6" in run_python(bench.site, compare).stderr


@pytest.mark.parametrize("uninstalls", [True, False])
def test_reinstalling_vllm_leaves_a_neighbour_that_can_be_reverted(bench, uninstalls):
    stock = fingerprint(bench.site)
    bench.add({"patches/a.patch": FIX + EVERYTHING}).apply()
    if uninstalls:
        uninstall(bench.site, "vllm")
    write_wheel(bench.site)
    assert bench.status().state == "stock" and NAME in bench.warnings[-1]
    assert bench.revert().changed and fingerprint(bench.site) == stock


@pytest.mark.parametrize(("version", "uninstalls"), [("0.6", True), ("0.6", False), ("0.7", True)])
def test_reinstalling_a_neighbour_is_noticed_and_apply_mends_it(
    bench, tmp_path, version, uninstalls
):
    bench.add({"patches/a.patch": EVERYTHING}).apply()
    if uninstalls:
        uninstall(bench.site, NAME)
    write_neighbour(bench.site, version)
    assert "has changed" in run_python(bench.site, "import vllm").stderr
    assert bench.status().state == "modified"
    bench.apply()
    assert bench.status().state == "applied" and not untrue_rows(bench.site, name=NAME)
    bench.revert()
    assert fingerprint(bench.site) == fingerprint(
        write_neighbour(write_wheel(tmp_path / "b"), version)
    )


@pytest.mark.parametrize("reinstalled", ["vllm", NAME])
def test_a_reinstall_after_a_kill_among_the_neighbours_renames_can_be_reverted(
    bench, tmp_path, reinstalled
):
    bench.add({"patches/a.patch": FIX + EVERYTHING})
    newer = NEIGHBOUR | {DECODE: CORE + "MORE = 1\n"}

    def reinstall(site):
        uninstall(site, reinstalled)
        return write_wheel(site) if reinstalled == "vllm" else write_neighbour(site, "0.7", newer)

    start = shutil.copytree(bench.site, tmp_path / "start")
    wanted = fingerprint(reinstall(shutil.copytree(start, tmp_path / "wanted")))
    writes = []
    with watching_writes(lambda event, args: writes.append(f"{event} {args[1:2]}")):
        bench.apply()
    renames = [n for n, write in enumerate(writes) if re.search("rename .*site/flashinfer", write)]
    for write in [*renames, renames[-1] + 1, renames[-1] + 3]:
        shutil.rmtree(bench.site)
        shutil.copytree(start, bench.site)
        with fault_at(write, "kill"), pytest.raises(Killed):
            bench.apply()
        reinstall(bench.site)
        bench.revert()
        assert fingerprint(bench.site) == wanted, writes[write]
    assert len(renames) > 5


def test_patched_packages_that_were_copied_without_their_dist_info_are_not_reverted(
    bench, tmp_path
):
    bench.add({"patches/a.patch": FIX + NEIGHBOUR_FIX}).apply()
    patched, bench.site = bench.site, write_neighbour(write_wheel(tmp_path / "other"))
    for package in ("vllm", "flashinfer"):
        shutil.copytree(patched / package, bench.site / package, dirs_exist_ok=True)
    assert bench.status().state == "applied"
    (problem,) = bench.refusal("revert").problems
    assert problem.file == DECODE and f"on this {NAME}" in problem.hint


def test_in_a_shared_namespace_each_file_goes_to_its_own_record(bench):
    for name in ("cudnn", "nccl"):
        write_wheel(bench.site, "1", {f"nvidia/{name}/a.py": "A = 1\n"}, name)
    before = record_rows(bench.site, "cudnn")
    diff = unified("nvidia/nccl/a.py", "A = 1\n", "A = 2\n") + unified(
        "nvidia/nccl/b.py", None, "\n"
    )
    bench.add({"patches/a.patch": diff}).apply()
    assert record_rows(bench.site, "cudnn") == before
    assert not untrue_rows(bench.site, ["nvidia/nccl/a.py", "nvidia/nccl/b.py"], "nccl")


def test_a_file_that_two_distributions_installed_is_refused(bench):
    write_wheel(bench.site, "0.5", NEIGHBOUR, "flashinfer")
    assert "have each installed" in str(bench.add({"patches/a.patch": NEIGHBOUR_FIX}).refusal())


@pytest.mark.parametrize(
    "files",
    [
        {"patches/a.patch": unified("absent/a.py", None, "A = 1\n")},
        {"patches/a.patch": unified("stray/a.py", "A = 1\n", "A = 2\n")},
        {"vendor_overrides/absent/a.py": ""},
        {"vendor_overrides/stray/a.py": "", "vendor_overrides/vllm/new.py": ""},
    ],
)
def test_a_package_that_no_distribution_beside_vllm_has_is_refused(bench, files):
    write_files(bench.site, {"stray/a.py": "A = 1\n"})
    assert "installed beside" in str(bench.add(files).refusal())


@pytest.mark.parametrize(
    "files",
    [
        {"patches/a.patch": unified("my_plugin.py", None, "A = 1\n")},
        {"patches/a.patch": unified("my_plugin.py", "", "A = 1\n")},
        {"patches/a.patch": FIX + unified("my_plugin.py", None, "A = 1\n")},
        {"patches/a.patch": NEIGHBOUR_FIX + unified("my_plugin.py", None, "A = 1\n")},
        {"patches/a.patch": FIX.replace("vllm/", "") + unified("my_plugin.pth", None, "a\n")},
        {"patches/a.patch": unified("site-packages/my_plugin.py", None, "A = 1\n")},
        {"vendor_overrides/my_plugin.py": ""},
        {"vendor_overrides/site-packages/my_plugin.py": ""},
        {"vendor_overrides/my_plugin.pth": "", "vendor_overrides/vllm/new.py": ""},
    ],
)
def test_a_new_file_for_the_top_of_the_site_is_refused(bench, files):
    assert "my_plugin" in str(bench.add(files).refusal())


def test_a_new_file_among_paths_that_start_in_vllm_is_announced(bench):
    diff = FIX.replace("vllm/", "") + unified("new.py", None, "A = 1\n")
    (change,) = bench.add({"patches/a.patch": diff}).apply().plan.changes
    assert "new.py is read as vllm/new.py" in change.notes[0]


@pytest.mark.parametrize("form", ["diff", "override"])
@pytest.mark.parametrize(
    ("written", "meant", "is_noted"),
    [
        ("config/theirs.py", "config/theirs.py", False),
        ("config/model.py", "vllm/config/model.py", False),
        ("config/both.py", "vllm/config/both.py", True),
        ("site-packages/config/both.py", "config/both.py", False),
    ],
)
def test_a_neighbour_that_is_named_as_a_folder_of_vllm(bench, form, written, meant, is_noted):
    write_wheel(bench.site, RELEASE, STOCK | {"vllm/config/both.py": CORE})
    write_wheel(bench.site, "1", {"config/theirs.py": CORE, "config/both.py": CORE}, "config")
    old = bench.read(meant)
    if form == "diff":
        bench.add({"patches/a.patch": unified(written, old, "A = 1\n")})
    else:
        bench.add({f"vendor_overrides/{written}": "A = 1\n"}).pin()
    (change,) = bench.apply().plan.changes
    assert change.files == [meant] and bool(change.notes) == is_noted
