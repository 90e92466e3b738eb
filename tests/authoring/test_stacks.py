"""`check`, `rebase`, `add` and `capture` for a kit on top of another."""

import pytest

from tests.authoring.upgrades import MODEL, NEW, core, files_with, fix
from tests.install.sites import CORE, STOCK, fingerprint, write_wheel
from tests.kit.builders import EXTENDING_OVERRIDE, unified, write_files
from vllm_graft.kit import read_kit

pytestmark = pytest.mark.usefixtures("needs_git")

PATH, KEPT = "vllm/core.py", "vllm/config/model.stock.py"
ON_TOP = unified(PATH, core(5), core(5, to="00"), context=1)


@pytest.fixture
def mine(bench, graft, tmp_path):
    """The bench's kit is the lower one."""
    bench.add({"patches/fix.patch": fix(5), f"vendor_overrides/{MODEL}": EXTENDING_OVERRIDE}).pin()
    return write_files(tmp_path / "mine", {"patches/.gitkeep": ""})


@pytest.fixture
def stacked(graft, mine):
    return lambda *words: graft("--kit", mine, *words)


def test_add_builds_on_the_kit_below_and_writes_to_the_last(bench, mine, stacked, tmp_path):
    before = fingerprint(bench.kit)
    assert stacked("add", write_files(tmp_path, {"fix.patch": ON_TOP}) / "fix.patch").code == 0
    assert (fingerprint(bench.kit), len(read_kit(mine).diffs)) == (before, 1)
    stacked("apply")
    assert (bench.site / PATH).read_text() == core(5, to="00")


def test_capture_keeps_only_the_edits(bench, graft, mine, stacked):
    stacked("apply")
    edits = {PATH: core(5, to="00"), KEPT: STOCK[MODEL] + "MORE = 1\n"}
    write_files(bench.site, edits)
    assert stacked("capture", "edits").code == 0
    assert "-    return 50\n+    return 500\n" in (mine / "patches/edits.patch").read_text()
    assert [stacked(command).code for command in ("revert", "apply")] == [0, 0]
    assert {path: (bench.site / path).read_text() for path in edits} == edits

    write_files(bench.site, {MODEL: EXTENDING_OVERRIDE + "A = 1\n"})
    assert "an override of the kit kit" in stacked("capture", "more").err
    assert "holds the kits kit, mine" in graft("capture", "more").err


def test_check_names_the_kit_and_sees_what_the_lower_one_adds(mine, stacked, release):
    upper = f"{EXTENDING_OVERRIDE}print(EXTENDED, Model)\n".replace("EXTENDED = True\n", "")
    write_files(mine, {"patches/fix.patch": ON_TOP, f"vendor_overrides/{MODEL}": upper})
    assert [stacked("pin").code, stacked("check", release({})).code] == [0, 0]
    release({MODEL: "class Network: ...\n"}, "1.4.0")
    changes = stacked("check", "1.4.0", "--json").json["changes"]
    assert [(change["kit"], change["verdict"]) for change in changes] == [
        ("kit", "base changed"),
        ("kit", "applies"),
        ("mine", "missing symbol"),
        ("mine", "applies"),
    ]
    assert "mine: patches/fix.patch" in stacked("check", "1.4.0", "--markdown").out


def test_rebase_carries_the_last_kit_once_those_below_fit(bench, graft, mine, stacked, release):
    write_files(mine, {"patches/fix.patch": unified(PATH, core(5), core(5, to="00"))})
    changed = {PATH: CORE.replace("step_6", "six")}
    assert "carry the kits before it" in stacked("rebase", release(changed)).err
    assert [run("rebase", NEW).code for run in (graft, stacked)] == [0, 0]
    bench.site = write_wheel(bench.site.with_name("new"), NEW, files_with(changed))
    stacked("apply")
    assert (bench.site / PATH).read_text() == core(5, to="00").replace("step_6", "six")
