"""What apply and revert promise about the tree."""

import compileall
import os
import py_compile
import shutil
import subprocess

import pytest

from tests.install.sites import (
    CORE,
    FIX,
    FIXED_CORE,
    RECORD,
    RELEASE,
    STOCK,
    fingerprint,
    run_python,
    untrue_rows,
    write_wheel,
)
from tests.kit.builders import EXTENDING_OVERRIDE, unified, write_files

READ_STEP = "import vllm.core; print(vllm.core.step_5())"


@pytest.fixture
def kit(bench):
    """A kit that changes, adds, deletes and overrides."""
    bench.add(
        {
            "patches/1-fix.patch": FIX,
            "patches/2-add.patch": unified("vllm/extra/new.py", None, "NEW = 1\n"),
            "patches/3-delete.patch": unified("vllm/lonely/only.py", "ONLY = 1\n", None),
            "vendor_overrides/vllm/config/model.py": EXTENDING_OVERRIDE,
        }
    ).pin()
    return bench


def test_revert_restores_every_byte_mode_and_time(kit):
    core = kit.site / "vllm/core.py"
    core.chmod(0o555)
    os.utime(core, (1000, 1000))
    stock = fingerprint(kit.site)
    kit.apply()
    assert core.stat().st_mode & 0o777 == 0o555
    assert run_python(kit.site, "import vllm.extra.new", PYTHONDONTWRITEBYTECODE="").returncode == 0
    assert kit.revert().changed
    assert fingerprint(kit.site) == stock
    assert core.stat().st_mtime == 1000
    assert not kit.revert().changed


def test_applying_twice_touches_nothing(kit):
    def identities():
        return {p: (p.stat().st_ino, p.stat().st_ctime_ns) for p in kit.site.rglob("*")}

    kit.apply()
    run_python(kit.site, "import vllm", PYTHONDONTWRITEBYTECODE="")
    before = identities()
    assert not kit.apply().changed
    assert identities() == before


def test_a_dry_run_writes_nothing(kit):
    stock = fingerprint(kit.site)
    assert kit.apply(dry_run=True).changed
    assert fingerprint(kit.site) == stock


def test_removing_a_change_gives_the_tree_that_never_had_it(kit):
    removed = {"patches/2-add.patch": (kit.kit / "patches/2-add.patch").read_bytes()}
    (kit.kit / "patches/2-add.patch").unlink()
    kit.apply()
    without = fingerprint(kit.site)
    kit.add(removed).apply()
    (kit.kit / "patches/2-add.patch").unlink()
    assert [change.name for change in kit.apply().removed] == ["patches/2-add.patch"]
    assert fingerprint(kit.site) == without


def test_one_bad_diff_keeps_the_previous_kit_and_every_misfit_is_named(kit):
    kit.apply()
    bad = unified("vllm/core.py", "a\nb\n", "a\nc\n")
    error = kit.add({"patches/0-bad.patch": bad, "patches/9-bad.patch": bad}).refusal()
    assert [p.change for p in error.problems] == ["patches/0-bad.patch", "patches/9-bad.patch"]
    assert "fix patches/0-bad.patch first" in error.problems[1].hint


def test_a_diff_can_build_on_an_earlier_one_in_the_series(bench):
    final = FIXED_CORE.replace("return 50", "return 500")
    second = unified("vllm/core.py", FIXED_CORE, final)
    files = {"patches/z.patch": FIX, "patches/a.diff": second, "patches/series": "z.patch\na.diff"}
    bench.add(files).apply()
    assert bench.read("vllm/core.py") == final


def test_record_stays_true(kit):
    kit.apply()
    assert untrue_rows(kit.site) == set()


def test_rows_that_others_add_to_record_survive(kit):
    stock, row = kit.read(RECORD), "vllm/vendor.so,,\r\n"
    kit.apply()
    write_files(kit.site, {RECORD: kit.read(RECORD) + row})
    kit.revert()
    assert kit.read(RECORD) == stock + row


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_an_installers_cache_is_never_written_through(kit, tmp_path, link):
    cache = kit.site.rename(tmp_path / "cache")
    shutil.copytree(cache, kit.site, copy_function=link)
    cached, stock = fingerprint(cache), fingerprint(kit.site)
    kit.apply()
    assert kit.read("vllm/core.py") == FIXED_CORE
    assert fingerprint(cache) == cached
    kit.revert()
    assert fingerprint(cache) == cached
    assert {**fingerprint(kit.site), RECORD: None} == {**stock, RECORD: None}
    assert kit.read(RECORD) == (cache / RECORD).read_bytes().decode()


def test_a_stock_symlink_whose_target_is_gone_comes_back_as_a_file(kit, tmp_path):
    cached = (kit.site / "vllm/core.py").rename(tmp_path / "core.py")
    (kit.site / "vllm/core.py").symlink_to(cached)
    kit.apply()
    cached.unlink()
    kit.revert()
    assert kit.read("vllm/core.py") == CORE


def test_bytecode_that_python_never_checks_is_not_left_stale(kit):
    def compile_unchecked():
        mode = py_compile.PycInvalidationMode.UNCHECKED_HASH
        compileall.compile_dir(kit.site, quiet=1, force=True, invalidation_mode=mode)

    compile_unchecked()
    kit.apply()
    assert run_python(kit.site, READ_STEP).stdout == "50\n"
    compile_unchecked()
    kit.revert()
    assert run_python(kit.site, READ_STEP).stdout == "5\n"
    assert not (kit.site / "vllm/_graft").exists()


def test_a_same_size_edit_within_a_second_is_seen_through_a_bytecode_prefix(bench, tmp_path):
    prefixed = {"PYTHONPYCACHEPREFIX": str(tmp_path / "pyc"), "PYTHONDONTWRITEBYTECODE": ""}
    for value in ("50", "51", "52"):
        bench.add({"patches/fix.patch": FIX.replace("50", value)}).apply()
        assert run_python(bench.site, READ_STEP, **prefixed).stdout == f"{value}\n"


def test_bytecode_that_pip_recorded_leaves_record_and_comes_back(kit):
    compileall.compile_dir(kit.site, quiet=1)
    rows = "".join(f"{p.relative_to(kit.site)},,\r\n" for p in kit.site.rglob("*.pyc"))
    write_files(kit.site, {RECORD: kit.read(RECORD) + rows})
    stock = fingerprint(kit.site)
    kit.apply()
    assert untrue_rows(kit.site) == set()
    assert run_python(kit.site, READ_STEP, PYTHONDONTWRITEBYTECODE="").stdout == "50\n"
    assert not kit.apply().changed
    kit.revert()
    assert fingerprint(kit.site) == stock


def test_a_strict_umask_does_not_hide_new_files_from_the_servers_user(kit):
    (kit.site / "vllm").chmod(0o755)
    previous = os.umask(0o077)
    try:
        kit.apply()
    finally:
        os.umask(previous)
    assert (kit.site / "vllm/extra").stat().st_mode & 0o777 == 0o755
    assert (kit.site / "vllm/extra/new.py").stat().st_mode & 0o777 == 0o644


@pytest.mark.parametrize("command", ["apply", "revert"])
@pytest.mark.parametrize("path", ["vllm/core.py", "vllm/extra/new.py", "vllm/lonely/only.py"])
def test_a_hand_edit_is_overwritten_only_on_request(kit, command, path):
    kit.apply()
    write_files(kit.site, {path: "MINE = 1\n"})
    (problem,) = kit.refusal(command).problems
    assert problem.file == path
    assert f"graft {command} --force" in problem.hint
    getattr(kit, command)(force=True)
    assert not (kit.site / path).exists() or "MINE" not in kit.read(path)


def test_managed_files_that_are_missing_or_stock_again_are_repaired(kit):
    kit.apply()
    applied = fingerprint(kit.site)
    (kit.site / "vllm/extra/new.py").unlink()
    write_files(kit.site, {"vllm/core.py": CORE})
    kit.apply()
    assert fingerprint(kit.site) == applied


def test_files_that_it_does_not_manage_are_not_judged(kit):
    (kit.site / "vllm/envs.py").unlink()
    write_files(kit.site, {"vllm/vendor.py": "VENDOR = 1\n"})
    kit.apply()
    assert (kit.status().state, kit.warnings) == ("applied", [])


def test_an_edit_made_before_the_first_apply_is_kept_and_reported(kit):
    write_files(kit.site, {"vllm/core.py": CORE + "MINE = 1\n"})
    kit.apply()
    assert kit.read("vllm/core.py") == FIXED_CORE + "MINE = 1\n"
    assert "vllm/core.py is not as its wheel shipped it" in kit.warnings[0]


def test_a_reinstall_over_the_kit_is_noticed_and_cleaned_up(kit):
    stock = fingerprint(kit.site)
    kit.apply()
    write_wheel(kit.site)
    assert kit.status().state == "stock"
    kit.apply()
    assert kit.read("vllm/core.py") == FIXED_CORE
    assert untrue_rows(kit.site) == set()
    write_wheel(kit.site)
    kit.revert()
    assert fingerprint(kit.site) == stock


def test_an_upgrade_over_the_kit_never_gets_the_old_releases_files_back(kit, tmp_path):
    newer = STOCK | {"vllm/core.py": "NEWER = 1\n"}
    kit.apply()
    shutil.rmtree(kit.site / f"vllm-{RELEASE}.dist-info")
    write_wheel(kit.site, "2.0.0", newer)
    kit.revert()
    assert fingerprint(kit.site) == fingerprint(write_wheel(tmp_path / "fresh", "2.0.0", newer))


def test_a_tree_without_metadata_takes_its_version_from_the_package(kit):
    shutil.rmtree(kit.site / f"vllm-{RELEASE}.dist-info")
    write_files(kit.site, {"vllm/_version.py": f"__version__ = version = '{RELEASE}+vendor'\n"})
    stock = fingerprint(kit.site)
    assert kit.apply().plan.release == RELEASE
    kit.revert()
    assert fingerprint(kit.site) == stock


@pytest.mark.parametrize(
    ("state", "cause"), [('{"format": 3}', "has format 3"), ("[", "damaged"), (None, "is gone")]
)
def test_state_that_cannot_be_trusted_is_refused(kit, state, cause):
    kit.apply()
    (kit.site / "vllm/_graft/state.json").unlink()
    if state:
        write_files(kit.site, {"vllm/_graft/state.json": state})
    assert cause in str(kit.refusal("revert"))


@pytest.mark.parametrize(
    ("whole", "damaged"),
    [
        ('"vllm/core.py": {', '"vllm/../core.py": {'),
        ('"mode": 420', '"mode": "rw"'),
        ('"notes": []', '"notes": 1'),
    ],
)
def test_state_with_a_value_that_graft_never_writes_is_refused(kit, whole, damaged):
    kit.apply()
    state = kit.read("vllm/_graft/state.json")
    write_files(kit.site, {"vllm/_graft/state.json": state.replace(whole, damaged)})
    assert "damaged" in str(kit.refusal("revert"))


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_an_install_inside_a_git_repository_is_patched_like_any_other(kit, tmp_path):
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    kit.apply()
    assert kit.read("vllm/core.py") == FIXED_CORE


def test_a_lost_original_is_refused(kit):
    kit.apply()
    shutil.rmtree(kit.site / "vllm/_graft/originals")
    assert "saved copy" in str(kit.refusal("revert"))
