"""No diff gives a traceback or a hang: the limits, what fuzzing found, and a little more of it."""

import random
from contextlib import suppress

import pytest

from tests.install.forms import FILE_HEADER, OPERATIONS, REFUSED, SAME_AS_CLEAN
from tests.install.sites import CORE, FIX, FIXED_CORE
from tests.kit.builders import unified
from vllm_graft.errors import GraftError
from vllm_graft.install import diffs
from vllm_graft.install.checks import check_result
from vllm_graft.install.tree import Disk, Overlay
from vllm_graft.kit import Diff
from vllm_graft.kit.header import diff_header

HUNK = "@@ -1 +1 @@\n-a\n+b\n"
TABLE_HEADER = "--- a/vllm/table.txt\n+++ b/vllm/table.txt\n"
TOKENS = [
    *(b"\n", b"\r", b"\0", b"\xff", b'"', b"\\", b"\\000", b"/", b"..", b" ", b"-", b"+", b"0"),
    *(b"@@\n", b"/dev/null", b"vllm/", b"rename to ", b"\\ No newline\n", b"999999999"),
]


def new_file(name: str, text: str = "A = 1\n") -> str:
    return unified(f"vllm/{name}", None, text)


ODD = {
    "a module without a name": (lambda: new_file("folder/.py"), "cannot be the name"),
    "hundreds of folders": (lambda: new_file("x/" * 400 + "a.py"), "cannot be the name"),
    "a name too long for the disk": (lambda: new_file("x" * 300), "cannot be the name"),
    "a line break in a name": (
        lambda: '--- /dev/null\n+++ "b/vllm/a\\nb"\n@@ -0,0 +1 @@\n+a\n',
        "cannot be the name",
    ),
    "a name of spaces": (lambda: f"--- a{' ' * 10**6}b\n+++ b\n{HUNK}", "characters long"),
    "a null in a module": (lambda: new_file("a.py", "\0\n"), "does not compile"),
    "an unknown coding": (lambda: new_file("a.py", "# coding: none\n"), "does not compile"),
    "deep nesting": (lambda: new_file("a.py", f"x = {'-' * 10**5}1\n"), "does not compile"),
    "deep json": (lambda: new_file("a.json", "[" * 10**6), "does not compile"),
    "lines after the end": (
        lambda: f"{FILE_HEADER}@@\n LAST = True\n+a\n\\ No newline at end of file\n+b\n",
        "after the end of its file",
    ),
    "almost a binary notice": (lambda: f"Binary files {' and ' * 10**5}\n", "no unified diff"),
    "too many hunks": (lambda: FILE_HEADER + HUNK * 50_001, "50,001 hunks, over the limit"),
    "too many files": (lambda: (FILE_HEADER + HUNK) * 10_001, "10,001 files, over the limit"),
    "one line over and over": (
        lambda: (
            new_file("table.txt", "a\n" * 9000) + TABLE_HEADER + "@@\n" + " a\n" * 2000 + "+b\n"
        ),
        "recur too often",
    ),
}


@pytest.mark.parametrize(("make", "cause"), ODD.values(), ids=ODD)
def test_is_refused_with_the_cause(bench, make, cause):
    assert cause in str(bench.add({"patches/odd.patch": make()}).refusal())


def test_a_diff_over_the_size_limit_is_refused_unread(bench):
    with (bench.kit / "patches/huge.patch").open("wb") as sparse:
        sparse.truncate(1 << 36)
    assert "patches/huge.patch: it has 68,719,476,736 bytes" in str(bench.refusal())


def test_a_diff_that_edits_too_many_lines_of_files_is_refused(bench, monkeypatch):
    monkeypatch.setattr(diffs, "MAX_LINES_READ", CORE.count("\n"))
    bench.add({"patches/odd.patch": FIX}).apply()
    assert "lines in all" in str(bench.add({"patches/odd.patch": FIX + FIX}).refusal())


def laid(disk: Disk, content: bytes) -> Overlay:
    tree = Overlay(disk)
    diffs.lay_diff(tree, Diff("a.patch", None, diff_header(content), content), ())
    for path in tree.changed:
        check_result(tree, path)
    return tree


def test_a_diff_cut_off_at_any_byte_gives_whole_hunks_or_a_refusal(bench):
    both = FIXED_CORE.replace("return 10\n", "return 100\n")
    diff, results = unified("vllm/core.py", CORE, both).encode(), set()
    for length in range(len(diff) + 1):
        with suppress(GraftError):
            results.add(laid(Disk(bench.site), diff[:length]).read("vllm/core.py").data.decode())
    assert results == {FIXED_CORE, both}


def test_mutated_diffs_stay_inside_the_package_or_are_refused(bench):
    rng, disk, accepted = random.Random(0), Disk(bench.site), 0
    forms = [
        *SAME_AS_CLEAN.values(),
        *(diff for diff, _ in (*REFUSED.values(), *OPERATIONS.values())),
    ]
    corpus = [form if isinstance(form, bytes) else form.encode() for form in (FIX, *forms)]
    for _ in range(3000):
        content = rng.choice(corpus)
        for _ in range(rng.randint(1, 3)):
            at = rng.randint(0, len(content))
            insert = rng.choice([*TOKENS, b"", rng.choice(corpus)])
            content = content[:at] + insert + content[at + rng.choice([0, 1, 9]) :]
        with suppress(GraftError):
            paths = laid(disk, content).changed
            assert all(path.startswith("vllm/") and ".." not in path.split("/") for path in paths)
            accepted += 1
    assert accepted > 100
