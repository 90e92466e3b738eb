"""`graft add --from`: a diff that was made for another release."""

import shlex

import pytest

from tests.authoring.upgrades import MODEL, applied, core, fix
from tests.install.sites import CORE, RELEASE, STOCK, fingerprint
from tests.kit.builders import unified, write_files
from vllm_graft.kit import read_kit

pytestmark = pytest.mark.usefixtures("needs_git")

PATH, OLD = "vllm/core.py", "1.0.0"
DRIFTED = CORE.replace("step_6", "six").replace("step_10", "ten")
CLASHING = core(5, to="5")


def made_for(text, step=5):
    return unified(PATH, text, text.replace(f"return {step}\n", f"return {step}0\n"))


@pytest.fixture
def conflict(bench, graft, release, tmp_path):
    """Stops at a conflict, and gives the file to resolve."""
    diff = unified(PATH, CLASHING, CLASHING.replace("55", "550"))
    diff += unified(MODEL, STOCK[MODEL], STOCK[MODEL] + "MORE = 1\n")
    source = write_files(tmp_path, {"fix.patch": diff}) / "fix.patch"
    run = graft("add", source, "--from", release({PATH: CLASHING}, OLD))
    assert (run.code, "graft add --continue" in run.err) == (1, True)
    return bench.kit / ".graft-add" / PATH


def result(bench):
    bench.apply()
    return (bench.site / PATH).read_text()


def test_the_error_names_a_command_that_works(bench, graft, release, tmp_path):
    source = (
        write_files(tmp_path, {"a fix.patch": f"Kind: fix\n{made_for(DRIFTED)}"}) / "a fix.patch"
    )
    command = (
        graft("add", source).err.split("`")[1].replace("RELEASE", release({PATH: DRIFTED}, OLD))
    )
    assert graft(*shlex.split(command.partition(" --kit")[0])[1:]).code == 0
    assert (result(bench), read_kit(bench.kit).diffs[0].header.kind) == (core(5), "fix")


def test_drifted_diffs_of_the_kit_are_recut_one_by_one(bench, graft, release):
    bench.add({"patches/1.patch": made_for(DRIFTED), "patches/2.patch": made_for(DRIFTED, 9)})
    assert "graft add FILE --from RELEASE" in graft("apply").err
    for name in ("patches/1.patch", "patches/2.patch"):
        assert graft("add", bench.kit / name, "--from", release({PATH: DRIFTED}, OLD)).code == 0
    assert result(bench) == core(5, 9)
    assert (bench.kit / "patches/1.patch~").read_text() == made_for(DRIFTED)


def test_other_releases_keep_a_shared_diff(bench, graft, release, tmp_path):
    folders = {f"patches/{name}/.gitkeep": "" for name in (OLD, RELEASE)}
    bench.add(folders | {"patches/1.patch": made_for(DRIFTED), "patches/2.patch": fix(1)})
    graft("add", bench.kit / "patches/1.patch", "--from", release({PATH: DRIFTED}, OLD))
    assert result(bench) == core(1, 5)
    old = applied(bench.kit, tmp_path / "old", OLD, {PATH: DRIFTED})
    assert "return 50" in (old / PATH).read_text()


def test_a_conflict_has_ordinary_markers(bench, graft, conflict):
    markers = f"<<<<<<< vLLM {RELEASE}\n    return 5\n=======\n    return 550\n>>>>>>> "
    assert (markers in conflict.read_text(), read_kit(bench.kit).diffs) == (True, ())
    assert "still has a conflict marker" in graft("add", "--continue").err
    conflict.write_text("def (")
    assert "does not compile" in graft("add", "--continue").err
    conflict.write_text(core(5))
    assert (graft("add", "--continue").code, conflict.exists()) == (0, False)
    assert (result(bench), "MORE" in (bench.site / MODEL).read_text()) == (core(5), True)


def test_a_resolution_does_not_undo_a_change_made_since(bench, graft, conflict):
    conflict.write_text(core(5))
    bench.add({"patches/a.patch": fix(9)})
    assert "has changed this file since" in graft("add", "--continue").err
    assert [graft("add", "--abort").code for _ in range(2)] == [0, 1]


@pytest.mark.parametrize(
    ("old", "diff", "fault"),
    [
        (CORE, made_for(DRIFTED), f"does not fit vLLM {OLD}"),
        (CLASHING, unified(PATH, CLASHING, CORE), "has all of it"),
    ],
    ids=["another release", "upstream"],
)
def test_a_refusal_writes_nothing(bench, graft, release, tmp_path, old, diff, fault):
    source, before = (
        write_files(tmp_path, {"fix.patch": diff}) / "fix.patch",
        fingerprint(bench.kit),
    )
    assert fault in graft("add", source, "--from", release({PATH: old}, OLD)).err
    assert fingerprint(bench.kit) == before
