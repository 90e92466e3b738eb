"""What `apply` makes of each form of diff."""

import pytest

from tests.install.forms import (
    OPERATIONS,
    PARTLY_UPSTREAM,
    REFUSED,
    SAME_AS_CLEAN,
    TEST_EDIT,
    git_header,
)
from tests.install.sites import CORE, FIX, FIXED_CORE, STOCK, fingerprint, untrue_rows
from tests.kit.builders import unified, write_files


@pytest.mark.parametrize("diff", SAME_AS_CLEAN.values(), ids=SAME_AS_CLEAN)
def test_gives_the_same_result_as_a_clean_diff(bench, diff):
    bench.add({"patches/fix.patch": diff}).apply()
    assert bench.read("vllm/core.py") == FIXED_CORE


@pytest.mark.parametrize(("diff", "cause"), REFUSED.values(), ids=REFUSED)
def test_is_refused_with_the_cause(bench, diff, cause):
    error = bench.add({"patches/fix.patch": diff}).refusal()
    assert cause in str(error)
    assert error.problems[0].change == "patches/fix.patch"


def test_a_misfit_names_the_change_file_hunk_and_lines(bench):
    other = CORE.replace("return 10\n", "return 'ten'\n")
    diff = unified("vllm/core.py", other, other.replace("1\n", "2\n", 1).replace("'ten'", "0"))
    (problem,) = bench.add({"patches/fix.patch": diff}).refusal().problems
    assert (problem.change, problem.file, problem.hunk) == ("patches/fix.patch", "vllm/core.py", 2)
    assert "'ten'" in problem.message
    assert "return 10" in problem.message


def test_skipped_files_are_reported(bench):
    (change,) = bench.add({"patches/fix.patch": TEST_EDIT + FIX}).apply().plan.changes
    assert change.notes == ["skipped tests/test_core.py: not part of a wheel"]


def test_what_is_already_in_the_release_is_reported_and_the_rest_applies(bench):
    both = FIXED_CORE.replace("return 10\n", "return 100\n")
    write_files(bench.site, {"vllm/core.py": FIXED_CORE})
    outcome = bench.add({"patches/fix.patch": unified("vllm/core.py", CORE, both)}).apply()
    assert bench.read("vllm/core.py") == both
    assert outcome.plan.changes[0].notes == ["vllm/core.py: hunk 1 is already there, at line 19"]


@pytest.mark.parametrize(("diff", "files"), OPERATIONS.values(), ids=OPERATIONS)
def test_adds_deletes_and_moves_files_and_takes_that_back(bench, diff, files):
    stock = fingerprint(bench.site)
    bench.add({"patches/a.patch": diff}).apply()
    assert {p: bench.read(p) if (bench.site / p).exists() else None for p in files} == files
    assert untrue_rows(bench.site) == set()
    assert not bench.apply().changed
    bench.revert()
    assert fingerprint(bench.site) == stock


@pytest.mark.parametrize(("diff", "count"), PARTLY_UPSTREAM.values(), ids=PARTLY_UPSTREAM)
def test_each_kind_of_change_is_reported_if_the_release_has_it(bench, diff, count):
    (change,) = bench.add({"patches/a.patch": diff}).apply().plan.changes
    assert ["already" in note for note in change.notes] == [True] * count
    assert {path: bench.read(path) for path in STOCK if "__init__" not in path} == {
        path: FIXED_CORE if text == CORE else text
        for path, text in STOCK.items()
        if "__init__" not in path
    }


def test_a_deletion_takes_its_emptied_folder_along(bench):
    bench.add({"patches/a.patch": OPERATIONS["deletion"][0]}).apply()
    assert not (bench.site / "vllm/lonely").exists()


def test_a_mode_change_gives_execution_to_those_who_may_read(bench):
    diff = git_header("vllm/core.py", "vllm/core.py", "old mode 100644", "new mode 100755")
    (bench.site / "vllm/core.py").chmod(0o640)
    bench.add({"patches/mode.patch": diff}).apply()
    assert (bench.site / "vllm/core.py").stat().st_mode & 0o777 == 0o750


def test_a_diff_made_in_the_package_adds_to_the_packages_own_benchmarks(bench):
    write_files(bench.site, {"vllm/benchmarks/serve.py": ""})
    diff = FIX.replace("vllm/", "") + unified("benchmarks/new.py", None, "A = 1\n")
    bench.add({"patches/a.patch": diff}).apply()
    assert bench.read("vllm/benchmarks/new.py") == "A = 1\n"


def test_a_module_that_diff_r_only_names_is_reported(bench):
    diff = f"{FIX}Only in b/vllm: __pycache__\nOnly in b/vllm: new.py\n"
    (change,) = bench.add({"patches/a.patch": diff}).apply().plan.changes
    assert [note.partition(":")[0] for note in change.notes] == ["skipped b/vllm/new.py"]


def test_the_diff_that_broke_a_file_is_named_and_not_the_last_to_touch_it(bench):
    later = unified("vllm/core.py", CORE, CORE.replace("return 10", "return 0"))
    bench.add({"patches/1.patch": FIX.replace("return 50", "return ("), "patches/2.patch": later})
    assert [problem.change for problem in bench.refusal().problems] == ["patches/1.patch"]


def test_a_diff_that_was_applied_by_hand_is_not_passed_off_as_upstream(bench):
    write_files(bench.site, {"vllm/core.py": FIXED_CORE})
    bench.add({"patches/fix.patch": FIX}).apply()
    assert bench.warnings[0].startswith("vllm/core.py is not as its wheel shipped it")


def test_a_path_through_a_symlinked_folder_is_refused(bench, tmp_path):
    (tmp_path / "outside").mkdir()
    (bench.site / "vllm/linked").symlink_to(tmp_path / "outside")
    bench.add({"patches/new.patch": unified("vllm/linked/new.py", None, "A = 1\n")})
    assert "vllm/linked is a symlink" in str(bench.refusal())
