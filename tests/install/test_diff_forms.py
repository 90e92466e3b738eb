"""Diffs as users have them: the same result as a clean one, or a refusal that names the cause."""

import codecs

import pytest

from tests.install.sites import CORE, FIX, FIXED_CORE, STOCK
from tests.kit.builders import unified, write_files

HUNK = FIX.split("\n", 2)[2]
BODY = HUNK.split("\n", 1)[1]
GIT = f"diff --git a/vllm/core.py b/vllm/core.py\nindex 1111111..2222222 100644\n{FIX}"
SITE = "/usr/local/lib/python3.12/dist-packages"
TEST_EDIT = unified("tests/test_core.py", "a\n", "b\n")


def named(old: str, new: str | None = None) -> str:
    return f"--- {old}\n+++ {new or old}\n{HUNK}"


def headed(header: str) -> str:
    return f"--- a/vllm/core.py\n+++ b/vllm/core.py\n{header}\n{BODY}"


def mail(diff: str) -> str:
    return (
        f"From {'0' * 40} Mon Sep 17 00:00:00 2001\nFrom: A <a@example.com>\n"
        "Subject: [PATCH] Fix it\n\n- one\n+ two\n---\n vllm/core.py | 2 +-\n\n"
        f"{diff}-- \n2.39.5\n\n"
    )


HALFWAY = CORE.replace("return 5\n", "return 7 * 7\n")
SAME_AS_CLEAN = {
    "git": GIT,
    "no prefix": named("vllm/core.py"),
    "dot prefix": named("./vllm/core.py"),
    "package relative": named("a/core.py", "b/core.py"),
    "absolute": named(f"{SITE}/vllm/core.py"),
    "absolute checkout": named("/tools/vllm/vllm/core.py"),
    "source release": named("vllm-1.2.3.orig/vllm/core.py", "vllm-1.2.3/vllm/core.py"),
    "orig": named("vllm/core.py.orig", "vllm/core.py"),
    "absolute and bare": named(f"{SITE}/vllm/core.py", "envs.py"),
    "backslashes": named("a\\vllm\\core.py"),
    "timestamps": named("vllm/core.py\t2025-01-02 03:04:05.000000000 +0000"),
    "timestamps after spaces": named("vllm/core.py    2025-01-02 03:04:05"),
    "epoch timestamps": named("vllm/core.py\t1970-01-01 00:00:00.000000000 +0000"),
    "crlf": GIT.replace("\n", "\r\n"),
    "cr": GIT.replace("\n", "\r"),
    "byte-order mark": codecs.BOM_UTF8 + FIX.encode(),
    "utf-16": GIT.replace("\n", "\r\n").encode("utf-16"),
    "latin-1 prose": b"Corrig\xe9\n" + FIX.encode(),
    "no final newline": FIX.rstrip("\n"),
    "blank context without its space": FIX.replace("\n \n", "\n\n").replace("\n \n", "\n\n"),
    "trailing blank lines": FIX + "\n\n",
    "prose": f"Fixes a thing.\n***************\n\n{FIX}\nThanks!\n",
    "code fence": f"```diff\n{FIX}```\n",
    "mail": mail(GIT),
    "mailbox": mail(unified("vllm/core.py", CORE, HALFWAY))
    + mail(unified("vllm/core.py", HALFWAY, FIXED_CORE)),
    "moved": headed("@@ -119,7 +119,7 @@ def other():"),
    "bare header": headed("@@"),
    "counts too low": headed("@@ -19,2 +19,2 @@"),
    "counts too high": headed("@@ -19,9 +19,12 @@"),
    "counts too high in a mail": mail(headed("@@ -19,9 +19,12 @@")),
    "with tests": TEST_EDIT + FIX,
    "with a picture in the docs": GIT
    + "diff --git a/docs/a.png b/docs/a.png\nnew file mode 100644\nindex 0000000..1111111\n"
    + "Binary files /dev/null and b/docs/a.png differ\n",
}

REFUSED = {
    "empty": ("", "no unified diff"),
    "web page": ("<!DOCTYPE html>\n<html>" + FIX, "web page"),
    "context differs": (FIX.replace("step_6", "step_six"), "context differs at line 25"),
    "whitespace differs": (FIX.replace("-    return", "-\treturn"), "context differs"),
    "only tests": (TEST_EDIT, "nothing in this diff applies"),
    "csrc": (FIX + unified("csrc/a.cu", "a\n", "b\n"), "a wheel cannot take"),
    "cmake": (unified("CMakeLists.txt", "a\n", "b\n"), "a wheel cannot take"),
    "requirements": (FIX + unified("requirements/a.txt", "a\n", "b\n"), "not part of the vllm"),
    "unknown new folder": (unified("elsewhere/a.py", None, "A = 1\n"), "not part of the vllm"),
    "other package": (named(f"{SITE}/torch/vllm/core.py"), "not part of the vllm package"),
    "dot dot": (unified("vllm/../evil.py", None, "A = 1\n"), "leaves the package"),
    "moved target": (named("vllm/model.py"), "moved to vllm/config/model.py"),
    "now a package": (named("vllm/config.py"), "moved to vllm/config/__init__.py"),
    "bad syntax": (FIX.replace("return 50", "return ("), "does not compile: line"),
    "cut off": (FIX.partition("+    return")[0], "cut off"),
    "new file cut off": (unified("vllm/n.py", None, "A = 1\nB = 2\n")[:-7], "cut off"),
    "wrapped": (FIX.replace("return 50", "return\n50"), "wrapped"),
    "stray addition": (FIX + "\n+EXTRA = 1\n", "header leaves it out"),
    "no file header": (HUNK, "not part of a whole file diff"),
    "no hunks": (GIT.partition("@@")[0], "has no hunks"),
    "no context": (unified("vllm/core.py", CORE, CORE + "A = 1\n", 0), "no context"),
    "context diff": ("*** a\n--- b\n***************\n*** 1 ****\n! a\n", "only unified"),
    "merge diff": ("diff --cc vllm/core.py\n", "only unified"),
    "binary": ("diff --git a/vllm/a.so b/vllm/a.so\nGIT binary patch\nliteral 1\n", "binary"),
    "symlink": (
        "diff --git a/vllm/l b/vllm/l\nnew file mode 120000\n" + unified("vllm/l", None, "/etc"),
        "symlink",
    ),
    "adds what exists": (unified("vllm/core.py", None, "A = 1\n"), "exists with other content"),
    "adds over a folder": (unified("vllm/config", None, "A = 1\n"), "is a folder"),
    "adds below a file": (unified("vllm/core.py/a.py", None, "A = 1\n"), "is a file"),
    "deletes part": (unified("vllm/config/model.py", "class Model:\n", None), "holds more"),
    "our own files": (unified("vllm/_graft/a.py", None, "A = 1\n"), "cannot change this path"),
}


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


@pytest.mark.parametrize(
    ("diff", "path", "content"),
    [
        (unified("vllm/a/b/new.py", None, "É = 1\n"), "vllm/a/b/new.py", "É = 1\n"),
        (unified("vllm/new.py", "", "A = 1"), "vllm/new.py", "A = 1"),
        (unified("config/new.py", None, "A = 1\n"), "vllm/config/new.py", "A = 1\n"),
        (unified("vllm/config/__init__.py", "", "A = 1\n"), "vllm/config/__init__.py", "A = 1\n"),
        ("diff --git a/vllm/a b.py b/vllm/a b.py\nnew file mode 100644\n", "vllm/a b.py", ""),
        ('--- /dev/null\n+++ "b/vllm/\\303\\251.txt"\n@@ -0,0 +1 @@\n+a\n', "vllm/é.txt", "a\n"),
    ],
)
def test_adds_files(bench, diff, path, content):
    bench.add({"patches/new.patch": diff}).apply()
    assert bench.read(path) == content
    assert not bench.apply().changed


@pytest.mark.parametrize(
    "new_name", ["/dev/null", "vllm/lonely/only.py\t1970-01-01 00:00:00 +0000"]
)
def test_deletes_a_file_and_its_emptied_folder(bench, new_name):
    diff = f"--- vllm/lonely/only.py\n+++ {new_name}\n@@ -1 +0,0 @@\n-ONLY = 1\n"
    bench.add({"patches/delete.patch": diff}).apply()
    assert not (bench.site / "vllm/lonely").exists()


def test_renames_with_an_edit_and_changes_modes(bench):
    old, new = "vllm/config/model.py", "vllm/config/shape.py"
    diff = (
        f"diff --git a/{old} b/{new}\nsimilarity index 60%\nrename from {old}\nrename to {new}\n"
        + unified(old, STOCK[old], STOCK[old].replace("1", "2")).replace(f"b/{old}", f"b/{new}")
        + "diff --git a/vllm/core.py b/vllm/core.py\nold mode 100644\nnew mode 100755\n"
    )
    (bench.site / "vllm/core.py").chmod(0o640)
    bench.add({"patches/move.patch": diff}).apply()
    assert bench.read(new) == "class Model:\n    size = 2\n"
    assert not (bench.site / old).exists()
    assert (bench.site / "vllm/core.py").stat().st_mode & 0o777 == 0o750


def test_a_path_through_a_symlinked_folder_is_refused(bench, tmp_path):
    (tmp_path / "outside").mkdir()
    (bench.site / "vllm/linked").symlink_to(tmp_path / "outside")
    bench.add({"patches/new.patch": unified("vllm/linked/new.py", None, "A = 1\n")})
    assert "vllm/linked is a symlink" in str(bench.refusal())
