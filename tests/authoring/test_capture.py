"""`graft capture`. Afterwards the install matches the kit, and reverts to the wheel's bytes."""

import pytest

from tests.authoring.upgrades import MODEL, applied, build_wheel, core, fix
from tests.install.sites import CORE, RELEASE, STOCK, fingerprint, untrue_rows
from tests.kit.builders import EXTENDING_OVERRIDE, unified, write_files

PATH, ONLY = "vllm/core.py", "vllm/lonely/only.py"


@pytest.fixture
def capture(bench, graft, release, tmp_path):
    """Makes edits and captures them. Returns the report, having checked what must hold after."""
    stock = fingerprint(bench.site)
    release({}, RELEASE)

    def run(edits, *words):
        for path, text in edits.items():
            (bench.site / path).unlink() if text is None else write_files(bench.site, {path: text})
        before = fingerprint(bench.kit), fingerprint(bench.site)
        report = graft("capture", *(words or ["mine"]), "--json").json
        if not report["ok"] or report["dry_run"]:
            assert (fingerprint(bench.kit), fingerprint(bench.site)) == before
        elif not report["left_out"]:
            assert (bench.status().state, untrue_rows(bench.site)) == ("applied", set())
            fresh = applied(bench.kit, tmp_path / report["digest"][7:], RELEASE, {})
            assert fingerprint(fresh / "vllm/config") == fingerprint(bench.site / "vllm/config")
            assert (fresh / PATH).read_bytes() == (bench.site / PATH).read_bytes()
            bench.revert()
            assert fingerprint(bench.site) == stock
            bench.apply()
        return report

    return run


def error(report):
    return report["errors"][0]["message"]


def test_edits_new_files_and_deletions_in_a_stock_install(bench, capture):
    edits = {PATH: core(5), "vllm/a b/[1, 2].json": "{}", "vllm/empty.py": "", ONLY: None}
    report = capture(edits, "mine", "-m", "Fix step five")
    assert sorted(report["files"].values()) == ["added", "added", "deleted", "edited"]
    assert (bench.kit / "patches/mine.patch").read_text().startswith("Description: Fix step five\n")
    assert {p: bench.read(p) if (bench.site / p).exists() else None for p in edits} == edits


@pytest.mark.parametrize(
    "text", [CORE.replace("\n", "\r\n"), CORE[:-1], CORE + "# é\x0c\u2028\n", "x = 1\n" * 50, ""]
)
def test_any_text_comes_back_byte_for_byte(bench, capture, text):
    assert capture({PATH: text})["ok"]
    assert bench.read(PATH) == text


def test_the_diff_goes_on_top_and_needs_no_wheel_for_managed_files(bench, graft):
    bench.add({f"patches/{RELEASE}/z.patch": fix(5)}).apply()
    hooked = bench.read("vllm/__init__.py")
    write_files(bench.site, {PATH: core(5, 6), "vllm/__init__.py": f"{hooked}MORE = 1\n"})
    report = graft("capture", "a", "--json").json
    assert report["written"] == [f"patches/{RELEASE}/a.patch", f"patches/{RELEASE}/series"]
    assert ("+    return 50" in report["diff"], "_graft" in report["diff"]) == (False, False)
    assert bench.status().state == "applied"


def test_a_refresh_keeps_the_header_and_a_backup(bench, capture):
    old = f"Description: Ours\nKind: fix\n\n{fix(5)}"
    bench.add({"patches/fix.diff": old}).apply()
    report = capture({PATH: core(1), MODEL: "size = 2\n"}, "fix")
    assert (report["refreshed"], report["change"]) == (True, "patches/fix.diff")
    assert report["diff"].startswith("Description: Ours\nKind: fix\n\ndiff --git")
    assert "return 50" not in report["diff"]
    assert (bench.kit / "patches/fix.diff~").read_text() == old


def test_a_refresh_beneath_a_later_diff(bench, capture, needs_git):
    bench.add({"patches/1.patch": fix(1), "patches/2.patch": fix(9)}).apply()
    assert "return 90" not in capture({PATH: core(1, 2, 9)}, "1")["diff"]
    assert "later diff" in error(capture({PATH: core(1, 2).replace("n 9\n", "n 99\n")}, "1"))
    assert capture({}, "3")["ok"]


def test_edits_under_and_in_an_extending_override(bench, capture):
    bench.add({f"vendor_overrides/{MODEL}": EXTENDING_OVERRIDE}).pin()
    bench.apply()
    report = capture(
        {MODEL: f"{EXTENDING_OVERRIDE}MORE = 1\n", "vllm/config/model.stock.py": "x = 1\n"}
    )
    assert report["diff"].endswith(unified(MODEL, STOCK[MODEL], "x = 1\n"))
    assert (bench.kit / f"vendor_overrides/{MODEL}").read_text().endswith("MORE = 1\n")


def test_a_kit_that_is_not_applied_yet_is_merged_and_not_undone(bench, capture, needs_git):
    bench.add({"patches/fix.patch": fix(5)})
    assert "changes the same lines" in error(capture({PATH: core(5, to="5")}))
    assert capture({PATH: core(9)})["ok"]
    assert bench.read(PATH) == core(5, 9)


def test_a_kit_that_changed_since_apply_is_not_undone(bench, capture):
    bench.add({"patches/fix.patch": fix(5)}).apply()
    bench.add({"patches/fix.patch": fix(1, 5)})
    assert "no longer those" in error(capture({PATH: core(5, 9)}))


def test_what_is_left_out_stays_in_the_install(bench, capture, monkeypatch):
    bench.add({"patches/fix.patch": fix(5)}).apply()
    monkeypatch.chdir(bench.site / "vllm")
    edits = {PATH: core(5, 9), MODEL: "x = 1\n", ONLY: "y = 1\n", "vllm/config/blob": "\0"}
    report = capture(edits | {"vllm/config/.model.py.swp": "x"}, "mine", "config")
    assert (list(report["files"]), len(report["left_out"])) == ([MODEL], 3)
    assert {path: bench.read(path) for path in edits} == edits
    assert list(capture({}, "rest")["files"]) == [PATH, ONLY]


def test_a_dry_run_and_refusals_change_nothing(bench, graft, capture):
    assert "no edits" in error(capture({}))
    assert capture({PATH: core(5)}, "mine", "--dry-run")["diff"].endswith(fix(5))
    assert "does not compile" in error(capture({PATH: "def ("}))
    assert graft("capture", "../x").code == graft("capture", "x", "vllm/../etc").code == 2


def test_originals_must_be_the_installs_own(bench, graft, release, tmp_path):
    write_files(bench.site, {PATH: core(5)})
    release({PATH: core(9)}, RELEASE)
    assert "did not come from" in graft("capture", "mine").err
    assert graft("capture", "mine", "--wheel", build_wheel(tmp_path, RELEASE, {})).code == 0
