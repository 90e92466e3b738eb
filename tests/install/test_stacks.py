"""Several kits in one install."""

import json
import shutil

import pytest

from tests.install.sites import CORE, FIX, FIXED_CORE, RELEASE, fingerprint, run_python, untrue_rows
from tests.kit.builders import EXTENDING_OVERRIDE, unified, write_files
from vllm_graft.cli import main
from vllm_graft.install import install_at, pin
from vllm_graft.install.plan import beneath
from vllm_graft.install.tree import Disk
from vllm_graft.kit import kit_digest, read_stack, shipped_kit
from vllm_graft.runtime.identity import verify_tree

OVERRIDE = "vendor_overrides/vllm/core.py"
SECOND_FIX = unified("vllm/core.py", FIXED_CORE, FIXED_CORE.replace("return 50", "return 500"))


def wrapping(word: str, saved_as: str = "") -> str:
    saved = saved_as or f"_before_{word}"
    return (
        f"{EXTENDING_OVERRIDE}{saved} = step_5\ndef step_5():\n    return f'{{{saved}()}} {word}'\n"
    )


@pytest.fixture
def graft(bench, capsys, monkeypatch):
    """Runs a command on kits beside the install, and gives its exit status and all it printed."""
    monkeypatch.chdir(bench.site.parent)

    def run(command, *kits):
        options = [word for kit in kits for word in ("--kit", kit)]
        status = main([*command.split(), *options, "--site", str(bench.site)])
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def kits(tmp_path, bench, graft):
    def write(**contents):
        for depth, (name, files) in enumerate(contents.items(), start=1):
            write_files(tmp_path / name, {"patches/README": "", **files})
            pin(install_at(bench.site), read_stack(list(contents)[:depth]), print)
        return list(contents)

    return write


def step_5(site) -> str:
    result = run_python(site, "import vllm.core; print(vllm.core.step_5())")
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_each_kit_applies_on_the_result_of_those_before(bench, graft, kits):
    stock = fingerprint(bench.site)
    stack = kits(ours={"patches/fix.patch": FIX}, theirs={"patches/fix.patch": SECOND_FIX})
    status, printed = graft("apply", *stack)
    assert status == 0
    assert "ours: patches/fix.patch" in printed and "theirs: patches/fix.patch" in printed
    assert step_5(bench.site) == "500"
    assert not untrue_rows(bench.site)
    assert "Already applied" in graft("apply", *stack)[1]
    kit = verify_tree(bench.site)
    assert kit.kits == {"ours": ["patches/fix.patch"], "theirs": ["patches/fix.patch"]}
    assert kit.digest == kit_digest(stack, RELEASE)

    assert "removed   theirs: patches/fix.patch" in graft("apply", "ours")[1]
    assert step_5(bench.site) == "50"
    graft("revert")
    assert fingerprint(bench.site) == stock


def test_extending_overrides_all_run_in_order_on_every_kits_diffs(bench, graft, kits):
    stock = fingerprint(bench.site)
    stack = kits(
        a={OVERRIDE: wrapping("a"), "patches/fix.patch": FIX},
        b={OVERRIDE: wrapping("b")},
        c={OVERRIDE: wrapping("c"), "patches/fix.patch": SECOND_FIX},
    )
    assert graft("apply", *stack)[0] == 0
    assert step_5(bench.site) == "500 a b c"
    again = "import importlib, vllm.core as c; print(importlib.reload(c).step_5(), c.__file__)"
    assert run_python(bench.site, again).stdout == f"500 a b c {bench.site}/vllm/core.stock.py\n"
    assert graft("apply", "b", "a")[0] == 0
    assert step_5(bench.site) == "50 b a"
    graft("revert")
    assert fingerprint(bench.site) == stock


def test_a_pin_is_of_the_stock_file_whatever_lies_between(tmp_path, graft, kits):
    kits(ours={"patches/fix.patch": FIX}, theirs={OVERRIDE: EXTENDING_OVERRIDE})
    kits(alone={OVERRIDE: EXTENDING_OVERRIDE})
    locks = [(tmp_path / kit / "graft.lock").read_text() for kit in ("theirs", "alone")]
    assert locks[0] == locks[1]
    assert graft("apply", "ours", "theirs")[0] == 0


def test_a_lower_kit_without_a_pin_is_not_sent_to_pin_the_last(tmp_path, graft, kits):
    stack = kits(ours={OVERRIDE: EXTENDING_OVERRIDE}, theirs={})
    (tmp_path / "ours/graft.lock").unlink()
    assert "pin ours as the last --kit" in graft("apply", *stack)[1]


def test_a_module_that_an_earlier_kit_adds_can_be_extended(bench, graft, kits):
    new = "vendor_overrides/vllm/new.py"
    stack = kits(ours={new: "A = 1\n"}, theirs={new: EXTENDING_OVERRIDE + "A += 1\n"})
    assert graft("apply", *stack)[0] == 0
    assert run_python(bench.site, "from vllm.new import A; print(A)").stdout == "2\n"


@pytest.mark.parametrize(
    ("lower", "content", "upper"),
    [
        ("patches/fix.patch", FIX, "A = 1\n"),
        (OVERRIDE, EXTENDING_OVERRIDE, "A = 1\n"),
        (OVERRIDE, "A = 2\n", "A = 1\n"),
        ("patches/gone.patch", unified("vllm/core.py", CORE, None), EXTENDING_OVERRIDE),
        (OVERRIDE, wrapping("a", "_stock"), wrapping("b", "_stock")),
        (
            OVERRIDE,
            EXTENDING_OVERRIDE + "import json as lib\n",
            "import os as lib\n" + wrapping("b"),
        ),
    ],
    ids=["diff", "extension", "whole file", "deletion", "shared name", "name bound too early"],
)
def test_a_clash_names_both_changes(bench, graft, kits, lower, content, upper):
    stack = kits(ours={lower: content}, theirs={OVERRIDE: upper})
    before = fingerprint(bench.site)
    status, printed = graft("apply", *stack)
    assert status == 1 and fingerprint(bench.site) == before
    assert f"error: theirs: {OVERRIDE}" in printed and f"ours: {lower}" in printed
    assert "--kit ours --kit theirs" in printed


@pytest.mark.parametrize(
    ("lower", "upper"),
    [
        ("import os\ndef a():\n    return os\n", "import os.path\n"),
        ("for name in 'ab':\n    pass\n", "for name in 'cd':\n    pass\n"),
        ("def a():\n    return LIMIT\nLIMIT = 1\n", "LIMIT = 2 * LIMIT\n"),
        ("def a():\n    return LAST\nLAST = 1\n", "LAST = 2\n"),
    ],
)
def test_names_that_are_shared_harmlessly_or_on_purpose_are_no_clash(graft, kits, lower, upper):
    stack = kits(a={OVERRIDE: EXTENDING_OVERRIDE + lower}, b={OVERRIDE: EXTENDING_OVERRIDE + upper})
    assert graft("apply", *stack)[0] == 0


def test_two_kits_may_hold_the_same_change(graft, kits):
    files = {"vendor_overrides/vllm/extra/__init__.py": "", "patches/fix.patch": FIX}
    status, printed = graft("apply", *kits(ours=files, theirs=files))
    assert status == 0 and printed.count("present   theirs: ") == 2


def test_a_diff_that_another_kit_is_in_the_way_of_names_it(graft, kits):
    rival = unified("vllm/core.py", CORE, CORE.replace("return 5\n", "return -5\n"))
    status, printed = graft(
        "apply", *kits(ours={"patches/a.patch": FIX}, b={"patches/b.patch": rival})
    )
    assert status == 1 and "ours: patches/a.patch changes this file first" in printed


def test_status_says_which_kit_a_change_is_from(tmp_path, graft, kits):
    stack = kits(ours={"patches/fix.patch": FIX}, theirs={"patches/fix.patch": SECOND_FIX})
    graft("apply", *stack)
    shutil.copytree(tmp_path / "theirs", tmp_path / "copy")
    assert graft("status", "ours", "copy")[0] == 0

    write_files(tmp_path / "copy", {"patches/fix.patch": "Kind: fix\n" + SECOND_FIX})
    changes = json.loads(graft("status --json", "ours", "copy")[1])["changes"]
    assert [(c["kit"], c["state"]) for c in changes] == [("ours", "applied"), ("copy", "changed")]
    status, printed = graft("status", "ours")
    assert status == 1 and "holds the stack ours + theirs" in printed


def test_the_digest_covers_the_order_and_the_split(kits):
    a, b = {"patches/a.patch": FIX}, {"patches/b.patch": SECOND_FIX}
    kits(a=a), kits(b=b), kits(both=a | b)
    assert len({kit_digest(stack, RELEASE) for stack in (["a", "b"], ["b", "a"], ["both"])}) == 3


def test_kits_before_and_after_the_command_are_one_stack(bench, graft, kits):
    kits(ours={"patches/fix.patch": FIX}, theirs={"patches/fix.patch": SECOND_FIX})
    assert graft("--kit ours apply", "theirs")[0] == 0
    assert step_5(bench.site) == "500"


def test_the_shipped_kit_has_a_name_and_is_never_written_to(graft, kits):
    kits(mine={})
    stack = read_stack(["@shipped", "mine"])
    assert stack.names == ["@shipped", "mine"] and stack.layers[0].kit.root == shipped_kit()
    assert "error: @shipped: this kit is for vLLM" in graft("apply", "@shipped", "mine")[1]
    for command in ("pin", "capture x", "rebase --abort"):
        status, printed = graft(command, "mine", "@shipped")
        assert status == 2 and "writes to the last kit" in printed


def test_kits_in_folders_of_one_name_are_told_apart(tmp_path, graft):
    for team in "ab":
        write_files(tmp_path / team, {"kit/patches/README": ""})
    assert read_stack(["a/kit", "b/kit"]).names == ["kit", "b/kit"]
    status, printed = graft("apply", "a/kit", "b/../a/kit")
    assert status == 2 and "given twice" in printed


def test_beneath_a_kit_an_extended_module_is_its_patched_stock_file(bench, kits):
    stack = read_stack(kits(ours={OVERRIDE: EXTENDING_OVERRIDE, "patches/fix.patch": FIX}))
    changed = beneath(stack, Disk(bench.site), RELEASE).changed
    assert {path: file.data.decode() for path, file in changed.items()} == {
        "vllm/core.py": FIXED_CORE
    }
