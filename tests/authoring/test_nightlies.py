"""Builds that no index has, and a kit that remembers its release."""

import shlex
import shutil

import pytest

from tests.authoring.upgrades import MODEL, NEW, core, files_with, fix
from tests.install.sites import CORE, RELEASE, write_wheel
from tests.kit.builders import EXTENDING_OVERRIDE, write_files

pytestmark = pytest.mark.usefixtures("needs_git")

PATH, TONIGHT, TOMORROW = "vllm/core.py", "1.3.0rc1.dev12", "1.3.0rc1.dev13"


def install(bench, version, changed):
    shutil.rmtree(bench.site)
    write_wheel(bench.site, f"{version}+gabc123", files_with(changed))


def test_a_kit_of_diffs_alone_remembers_its_release(bench, graft, release, tmp_path):
    graft("add", write_files(tmp_path, {"fix.patch": fix(5)}) / "fix.patch")
    release({}, RELEASE)
    install(bench, NEW, {PATH: CORE.replace("step_6", "six")})
    report = graft("check", "installed", "--json").json
    assert (report["from"], report["changes"][0]["rebase"]) == (RELEASE, "merge")


def test_the_hints_lead_from_a_refused_nightly_to_an_applied_kit(bench, graft, release):
    bench.add({f"patches/{RELEASE}/a.patch": fix(5), f"vendor_overrides/{MODEL}": "A = 1\n"}).pin()
    release({}, RELEASE)
    install(bench, TONIGHT, {PATH: CORE.replace("step_6", "six")})
    assert f"graft rebase {TONIGHT}" in graft("apply").err
    run = graft("check", TONIGHT)
    for expected in ("rebase", "apply"):
        _, *words = shlex.split(run.err.split("`")[-2].partition(" --kit")[0])
        run = graft(*words)
        assert (words[0], run.code, "install vllm" in run.err) == (expected, 0, False)


def test_a_rebase_from_a_nightly_that_is_gone(bench, graft):
    install(bench, TONIGHT, {})
    kit = {"patches/1.patch": fix(1), "patches/2.patch": fix(5)}
    bench.add(kit | {f"vendor_overrides/{MODEL}": EXTENDING_OVERRIDE}).pin()
    install(bench, TOMORROW, {PATH: core(5, to="5"), MODEL: "NEW = 1\n"})
    assert graft("rebase", "installed", "--json").json["stop"]["name"].endswith(MODEL)
    assert graft("rebase", "--continue", "--json").json["stop"]["name"] == "patches/2.patch"
    assert "conflict marker" in graft("rebase", "--continue").err
    resolved = core(1).replace("return 5\n", "return 550\n")
    write_files(bench.kit / ".graft-rebase", {PATH: resolved})
    assert [graft(*words).code for words in (["rebase", "--continue"], ["apply"])] == [0, 0]
    assert (bench.site / PATH).read_text() == resolved


def test_a_nightly_that_is_not_installed_has_a_hint_of_its_own(bench, graft):
    bench.add({"patches/1.patch": fix(1)})
    assert "PyPI has no nightly builds" in graft("check", TOMORROW).err
