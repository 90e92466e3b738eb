"""`graft rebase`. Each result is judged by applying it to both releases."""

import re
import shutil

import pytest

from tests.authoring.upgrades import MODEL, NEW, applied, core, fix
from tests.install.sites import CORE, RELEASE, STOCK, fingerprint, write_wheel
from tests.kit.builders import EXTENDING_OVERRIDE, unified, write_files
from vllm_graft.kit import kit_digest, read_kit

pytestmark = pytest.mark.usefixtures("needs_git")

PATH, MOVED = "vllm/core.py", "vllm/engine/steps.py"
OVERRIDE = f"vendor_overrides/{MODEL}"
CLASH = {PATH: core(5, to="5")}


class Upgrade:
    def __init__(self, bench, graft, release, folder):
        self.bench, self.graft, self.release, self.folder = bench, graft, release, folder
        self.work = bench.kit / ".graft-rebase"

    def start(self, kit, changed):
        self.bench.add(kit).pin()
        self.changed, self.old_result = changed, self._result("before", RELEASE, {})
        return self.graft("rebase", self.release(changed), "--json").json

    def go_on(self, edits=None, step="--continue"):
        write_files(self.work, edits or {})
        return self.graft("rebase", step, "--json").json

    def result(self):
        """The new release's modules with the kit, once the old one's are seen to be as before."""
        assert not self.work.exists()
        assert self._result("after", RELEASE, {}) == self.old_result
        return self._result("new", NEW, self.changed)

    def _result(self, name, version, changed):
        site = applied(self.bench.kit, self.folder / name, version, changed)
        texts = {str(p.relative_to(site)): p.read_text() for p in site.glob("vllm/**/*.py")}
        return {path: re.sub(r"\A# Releases: .*\n", "", text) for path, text in texts.items()}


@pytest.fixture
def upgrade(bench, graft, release, tmp_path):
    return Upgrade(bench, graft, release, tmp_path)


def outcomes(report):
    return [change["outcome"] for change in report["changes"]]


@pytest.mark.parametrize("scope", ["", f"{RELEASE}/"], ids=["shared", "release"])
@pytest.mark.parametrize("form", ["diff", "override"])
@pytest.mark.parametrize(
    ("changed", "path", "expected"),
    [
        ({}, PATH, core(1, 5)),
        ({PATH: f"import os\n{CORE}"}, PATH, f"import os\n{core(1, 5)}"),
        ({PATH: CORE.replace("step_6", "six")}, PATH, core(1, 5).replace("step_6", "six")),
        ({PATH: core(1, 9)}, PATH, core(1, 5, 9)),
        ({PATH: core(1, 5, 9)}, PATH, core(1, 5, 9)),
        ({PATH: None, MOVED: core(9)}, MOVED, core(1, 5, 9)),
    ],
    ids=["same", "moved", "context", "partly", "upstream", "renamed"],
)
def test_a_change_crosses_and_the_old_release_keeps_it(
    upgrade, scope, form, changed, path, expected
):
    kits = {
        "diff": {f"patches/{scope}fix.patch": fix(1, 5)},
        "override": {f"vendor_overrides/{scope}{PATH}": core(1, 5)},
    }
    assert upgrade.start(kits[form], changed)["state"] == "done"
    result = upgrade.result()
    assert result[path] == expected
    assert (PATH in result) == (path == PATH)


def test_what_is_wholly_upstream_is_dropped_and_a_second_fix_is_not(bench, upgrade):
    kit = {
        f"patches/{RELEASE}/a.patch": fix(1),
        f"patches/{RELEASE}/b.patch": f"Kind: fix\n\n{fix(5, 9)}",
    }
    bench.add(kit)
    digest = kit_digest(bench.kit, RELEASE)
    assert outcomes(upgrade.start({}, {PATH: core(1, 5)})) == ["dropped", "kept"]
    (left,) = read_kit(bench.kit).changes_for(NEW)
    assert (left.name, left.header.kind) == (f"patches/{NEW}/b.patch", "fix")
    assert (b"return 50" in left.content, b"return 90" in left.content) == (False, True)
    assert kit_digest(bench.kit, RELEASE) == digest


def stored(bench):
    files = (path for path in bench.kit.rglob("*") if path.is_file())
    return sorted(str(path.relative_to(bench.kit)) for path in files if path.name != "graft.lock")


def test_a_kit_that_fits_only_learns_the_release(bench, upgrade):
    report = upgrade.start({"patches/fix.patch": fix(5)}, {PATH: core(9)})
    kit = read_kit(bench.kit)
    assert (report["written"], kit.fitted, kit.releases) == (["graft.lock"], {RELEASE, NEW}, set())


@pytest.mark.parametrize(
    ("field", "expected"),
    [(RELEASE, f"{RELEASE}, {NEW}"), (">=1.0", ">=1.0"), (">=1.0 <1.3", f">=1.0 <1.3, {NEW}")],
)
def test_an_unchanged_change_is_widened_and_not_copied(bench, upgrade, field, expected):
    kit = {"patches/a.patch": "Releases: {}\n" + fix(5), OVERRIDE: "# Releases: {}\nOURS = 1\n"}
    upgrade.start({name: text.format(field) for name, text in kit.items()}, {PATH: core(9)})
    assert {name: (bench.kit / name).read_text() for name in stored(bench)} == {
        name: text.format(expected) for name, text in kit.items()
    }
    assert upgrade.result()[PATH] == core(5, 9)


def test_an_unchanged_change_leaves_its_release_folder(bench, upgrade):
    kit = {
        "patches/z.patch": fix(1),
        f"patches/{RELEASE}/series": "b.patch -R\na.patch\n",
        f"patches/{RELEASE}/b.patch": unified(PATH, core(5), CORE),
        f"patches/{RELEASE}/a.patch": unified(PATH, core(5), core(5, to="00")),
        f"vendor_overrides/{RELEASE}/{MODEL}": "OURS = 1\n",
    }
    upgrade.start(kit, {PATH: core(9)})
    assert (bench.kit / "patches/series").read_text() == "z.patch\nb.patch -R\na.patch\n"
    assert [name for name in stored(bench) if RELEASE in name] == [f"patches/{RELEASE}/.gitkeep"]
    assert read_kit(bench.kit).releases == {RELEASE, NEW}
    result = upgrade.result()
    assert ("return 500" in result[PATH], result[MODEL]) == (True, "OURS = 1\n")


def test_three_upgrades_store_each_version_of_a_change_once(bench, graft, upgrade, tmp_path):
    changed = {PATH: CORE.replace("step_6", "six"), MODEL: "# New.\n" + STOCK[MODEL]}
    upgrade.start({"patches/a.patch": fix(5), OVERRIDE: STOCK[MODEL] + "OURS = 1\n"}, changed)
    for old, version in ((NEW, "1.4.0"), ("1.4.0", "1.5.0")):
        assert graft("rebase", upgrade.release(changed, version), "--from", old).code == 0
    assert [name for name in stored(bench) if name.endswith((".py", ".patch"))] == [
        f"patches/a-{NEW}.patch",
        "patches/a.patch",
        f"vendor_overrides/{RELEASE}/{MODEL}",
        OVERRIDE,
    ]
    last = applied(bench.kit, tmp_path / "last", "1.5.0", changed)
    assert (last / PATH).read_text() == upgrade.result()[PATH] == core(5).replace("step_6", "six")


def test_an_open_range_ends_where_upstream_has_the_change(bench, upgrade):
    upgrade.start({"patches/a.patch": f"Releases: >=1.2.0\n{fix(5)}"}, {PATH: core(5)})
    assert read_kit(bench.kit).diffs[0].header.releases == (f">=1.2.0 <{NEW}",)


def test_a_dropped_diff_does_not_uncover_the_one_that_it_displaced(bench, upgrade):
    own = f"Displaces: a.patch\n{fix(5)}"
    upgrade.start({"patches/a.patch": fix(9), f"patches/{RELEASE}/a.patch": own}, {PATH: core(5)})
    assert upgrade.result()[PATH] == core(5)


def test_shared_diffs_keep_their_order_and_names_do_not_clash(bench, upgrade):
    kit = {
        "patches/series": "z.patch\na.patch\n",
        "patches/z.patch": fix(5).replace("\n", "\r\n"),
        "patches/a.patch": unified(PATH, core(5), core(5, to="00"), context=1),
        f"patches/{RELEASE}/a.patch": f"Releases: {RELEASE}\n{fix(9)}",
    }
    upgrade.start(kit, {PATH: CORE.replace("step_6", "six")})
    names = [diff.name for diff in read_kit(bench.kit).changes_for(NEW)]
    assert names == [f"patches/{NEW}/z.patch", "patches/a.patch", f"patches/a-{RELEASE}.patch"]
    assert upgrade.result()[PATH] == core(9).replace("n 5\n", "n 500\n").replace("step_6", "six")


def test_a_quilt_folder_with_a_reversed_diff_a_mail_and_a_loose_override(bench, upgrade):
    (bench.kit / "patches").rmdir()
    mail = "Content-Transfer-Encoding: quoted-printable\n\n" + unified(
        PATH, CORE, f"A=3D10\n{CORE}"
    )
    kit = {
        "series": "undo.patch -R\nmail.patch\n",
        "undo.patch": unified(PATH, core(5), CORE),
        "mail.patch": mail,
        MODEL: "OURS = 1\n",
    }
    upgrade.start(kit, {PATH: None, MOVED: CORE})
    result = upgrade.result()
    assert (result[MOVED], result[MODEL]) == (f"A=10\n{core(5)}", "OURS = 1\n")


def test_diffs_on_overrides_new_files_and_deletions(upgrade):
    kit = {
        f"vendor_overrides/{PATH}": f"# Releases: {RELEASE}\n{core(1)}",
        f"vendor_overrides/{MODEL}": EXTENDING_OVERRIDE,
        "patches/1.patch": fix(5) + unified(MODEL, STOCK[MODEL], "size = 2\n"),
        "patches/2.patch": unified("vllm/new.py", None, "N = 1\n")
        + unified("vllm/lonely/only.py", STOCK["vllm/lonely/only.py"], None),
    }
    upgrade.start(kit, {PATH: None, MOVED: core(9)})
    result = upgrade.result()
    assert (result[MOVED], result["vllm/config/model.stock.py"]) == (core(1, 5, 9), "size = 2\n")
    assert ("vllm/new.py" in result, "vllm/lonely/only.py" in result) == (True, False)


def test_a_hunk_does_not_slide_onto_a_twin(bench, upgrade):
    body = "".join(f"    {name} = 1\n" for name in "abcdefg")
    twins = f"def first():\n{body}\n\ndef second():\n{body}"
    write_wheel(bench.site, RELEASE, STOCK | {PATH: twins})
    bench.add({"patches/fix.patch": unified(PATH, twins, twins.replace("d = 1", "d = 2", 1))})
    upgrade.release({PATH: twins.replace("d = 1", "d = 3", 1)})
    assert upgrade.graft("rebase", NEW, "--json").json["state"] == "stopped"


def test_conflicts_stop_one_at_a_time_and_the_kit_waits_for_the_last(bench, upgrade):
    kit = {"patches/1.patch": fix(1, 5), "patches/2.patch": fix(9)}
    report = upgrade.start(kit, {PATH: core(5, 9, to="5")})
    assert report["stop"]["files"] == [f".graft-rebase/{PATH}"]
    markers = (
        f"<<<<<<< vLLM {NEW}\n    return 55\n=======\n    return 50\n>>>>>>> patches/1.patch\n"
    )
    marked = (upgrade.work / PATH).read_text()
    assert markers in marked
    assert "still has a conflict marker" in upgrade.go_on()["errors"][0]["message"]
    assert "does not compile" in upgrade.go_on({PATH: "def ("})["errors"][0]["message"]
    assert "in progress" in upgrade.graft("rebase", NEW).err

    first = marked.replace(markers, "    return 550\n")
    assert upgrade.go_on({PATH: first, f"{PATH}~": "x"})["stop"]["name"] == "patches/2.patch"
    assert read_kit(bench.kit).releases == frozenset()
    second = first.replace("return 95", "return 950")
    assert outcomes(upgrade.go_on({PATH: second})) == ["resolved", "resolved"]
    assert upgrade.result()[PATH] == second


def test_abort_leaves_the_kit_as_it_was(bench, graft, upgrade):
    before = fingerprint(bench.add({"patches/fix.patch": fix(5)}).kit)
    upgrade.start({}, CLASH)
    assert (graft("rebase", "--abort").code, fingerprint(bench.kit)) == (0, before)
    assert [graft("rebase", step).code for step in ("--abort", "--continue", "--skip")] == [1] * 3


def test_skip_drops_a_change_from_the_new_release_only(upgrade):
    upgrade.start({"patches/fix.patch": fix(1, 5)}, CLASH)
    assert outcomes(upgrade.go_on(step="--skip")) == ["skipped"]
    assert upgrade.result()[PATH] == CLASH[PATH]


def test_a_file_that_is_gone_is_not_taken_as_fixed(upgrade):
    upgrade.start({"patches/fix.patch": fix(5)}, {PATH: None})
    assert "+    return 50" in (upgrade.work / PATH).read_text()
    assert not upgrade.go_on()["ok"]
    (upgrade.work / PATH).unlink()
    assert upgrade.go_on({MODEL: "FIXED_HERE = 1\n"})["ok"]
    assert upgrade.result()[MODEL] == "FIXED_HERE = 1\n"


@pytest.mark.parametrize("addition", ["", "MORE = 1\n"])
def test_an_extending_override_is_pinned_again_only_after_review(upgrade, addition):
    report = upgrade.start({f"vendor_overrides/{PATH}": EXTENDING_OVERRIDE}, {PATH: core(9)})
    assert report["state"] == "stopped"
    assert "+    return 90" in (upgrade.work / "upstream.diff").read_text()
    assert not upgrade.go_on({"vllm/core.stock.py": CORE})["ok"]
    assert upgrade.go_on({"vllm/core.stock.py": core(9), PATH: EXTENDING_OVERRIDE + addition})["ok"]
    assert upgrade.result()[PATH] == EXTENDING_OVERRIDE + addition


def test_an_override_whose_file_is_gone_must_move(upgrade):
    upgrade.start({f"vendor_overrides/{PATH}": core(5)}, {PATH: None})
    assert "no such file" in upgrade.go_on()["errors"][0]["message"]
    (upgrade.work / PATH).replace(upgrade.work / MODEL)
    assert upgrade.go_on()["ok"]
    assert upgrade.result()[MODEL] == core(5)


def test_nothing_that_changes_during_a_stop_costs_a_resolution(bench, graft, upgrade):
    upgrade.start({"patches/fix.patch": fix(5)}, CLASH)
    bench.add({"patches/fix.patch": fix(1, 5)})
    assert (
        "edited, moved or removed"
        in upgrade.go_on({PATH: core(5, to="50")})["errors"][0]["message"]
    )
    bench.add({"patches/fix.patch": fix(5)})
    (upgrade.work / "vllm").rename(upgrade.work / "away")
    assert "gone or incomplete" in upgrade.go_on()["errors"][0]["message"]
    (upgrade.work / "away").rename(upgrade.work / "vllm")
    shutil.rmtree(bench.site)
    write_wheel(bench.site, NEW)
    upgrade.release({}, RELEASE)
    assert upgrade.go_on()["ok"]
    assert upgrade.result()[PATH] == core(5, to="50")


def test_a_damaged_state_can_be_aborted(graft, upgrade):
    upgrade.start({"patches/fix.patch": fix(5)}, CLASH)
    assert "damaged" in upgrade.go_on({"state.json": "[]"})["errors"][0]["message"]
    assert graft("rebase", "--abort").code == 0


def test_abort_clears_what_a_killed_rebase_left(graft, upgrade):
    upgrade.start({"patches/fix.patch": fix(5)}, CLASH)
    (upgrade.work / "state.json").unlink()
    assert "graft rebase --abort" in graft("rebase", "--continue").err
    assert (graft("rebase", "--abort").code, upgrade.work.exists()) == (0, False)


def test_a_second_upgrade_starts_from_the_first(bench, graft, upgrade, tmp_path):
    upgrade.start({"patches/fix.patch": fix(5)}, {PATH: None, MOVED: CORE})
    third = {PATH: None, MOVED: CORE.replace("step_6", "six")}
    bench.site = write_wheel(tmp_path / "upgraded", "1.4.0")
    assert graft("rebase", upgrade.release(third, "1.4.0"), "--json").json["from"] == NEW
    assert "return 50" in (applied(bench.kit, tmp_path / "3", "1.4.0", third) / MOVED).read_text()


@pytest.mark.parametrize(
    ("kit", "expected"),
    [
        ({f"patches/{RELEASE}/a.patch": fix(5), f"patches/{NEW}/a.patch": fix(5)}, "already has"),
        ({"patches/a.patch": fix(5).replace("step_6", "x")}, f"make the kit fit vLLM {RELEASE}"),
    ],
)
def test_a_kit_that_cannot_start(bench, graft, release, kit, expected):
    before = fingerprint(bench.add(kit).kit)
    assert expected in graft("rebase", release({})).err
    assert fingerprint(bench.kit) == before


def test_without_git_it_says_so(bench, graft, release, monkeypatch):
    bench.add({"patches/fix.patch": fix(5)})
    monkeypatch.setenv("PATH", "")
    assert "needs git" in graft("rebase", release({PATH: core(9)})).err


@pytest.mark.parametrize("words", [[], [NEW, "--continue"], [RELEASE], ["--skip", "--from", "1.0"]])
def test_bad_usage(graft, words):
    assert graft("rebase", *words).code == 2
