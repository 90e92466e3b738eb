"""No file of a kit is left out unsaid, and the kit that is read is the one that was meant."""

import json
import os
import random
import resource
import shutil
import subprocess
import sys

import pytest

from tests.install.sites import (
    CORE,
    FIX,
    FIXED_CORE,
    RELEASE,
    Bench,
    fingerprint,
    write_neighbour,
    write_wheel,
)
from tests.kit.builders import unified, write_files
from vllm_graft.cli import main
from vllm_graft.kit import default_kit, shipped_kit
from vllm_graft.kit.header import diff_header, override_header
from vllm_graft.kit.limits import MAX_KIT_BYTES, MAX_SOURCE_BYTES


@pytest.fixture
def graft(bench, capsys):
    def run(*words):
        status = main([*map(str, words), "--site", str(bench.site)])
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("series", [{}, {"patches/series": "./#44253-fix.patch\n"}])
def test_a_diff_named_for_its_pull_request_applies(bench, series):
    bench.add({"patches/#44253-fix.patch": FIX, **series}).apply()
    assert bench.read("vllm/core.py") == FIXED_CORE


def test_pin_lists_such_a_diff_so_that_it_is_no_comment(bench):
    (bench.kit / "patches").rmdir()
    bench.add({"#44253-fix.patch": FIX}).pin()
    assert [change.name for change in bench.apply().plan.changes] == ["#44253-fix.patch"]


@pytest.mark.parametrize(
    ("name", "content", "way_out"),
    [
        ("fix.patch", FIX, "into patches/"),
        ("patches/vllm/core.py", FIXED_CORE, "to vendor_overrides/vllm/core.py"),
        (f"patches/{RELEASE}/vllm/a.json", "{}", f"to vendor_overrides/{RELEASE}/vllm/a.json"),
        ("vendor_overrides/vllm/core.py.patch", FIX, "to patches/NAME.patch"),
        ("vendor_overrides/vllm/config/fix", f"Kind: fix\r\n{FIX}", "to patches/NAME.patch"),
        (f"vendor_overrides/{RELEASE}/vllm/core.py", FIX, f"to patches/{RELEASE}/NAME.patch"),
        ("vendor_overrides/fix.diff", FIX, "to patches/NAME.patch"),
    ],
)
def test_a_change_in_the_wrong_place_is_refused_with_the_right_one(bench, name, content, way_out):
    (problem,) = bench.add({name: content}).refusal().problems
    assert problem.change == name and way_out in problem.hint


def test_a_module_may_quote_a_diff(bench):
    bench.add({"vendor_overrides/vllm/sample.py": f'DIFF = """\n{FIX}"""\n'}).apply()
    assert FIX in bench.read("vllm/sample.py")


def test_a_download_that_the_kit_has_taken_in_is_only_named(bench, graft):
    bench.add({"44253.diff": FIX, "patches/fix.patch": f"Kind: fix\n\n{FIX}"})
    status, printed = graft("apply", "--kit", bench.kit)
    assert status == 0 and "ignored   44253.diff" in printed


def test_a_folder_named_for_a_series_of_releases_is_refused(bench):
    bench.add({"patches/1.2/fix.patch": FIX, f"patches/{RELEASE}/README": ""})
    assert "Releases: 1.2`" in bench.refusal().problems[0].hint


def test_a_series_in_a_header_is_every_release_of_it(bench):
    assert bench.add({"patches/fix.patch": f"Releases: 1.2\n{FIX}"}).apply().plan.changes


@pytest.mark.parametrize("rest", ["0.9.0, 0.9.1", "the ones with a scheduler"])
def test_prose_is_not_a_field(rest):
    prose = f"Subject: Fix it\n\nThis went unnoticed in two\nreleases: {rest}\n"
    assert diff_header(f"{prose}\n{FIX}".encode()).releases == ()
    assert override_header("".join(f"# {s}\n" for s in prose.split("\n")).encode()).releases == ()
    assert diff_header(f"A title\nReleases: 0.9.0\n{FIX}".encode()).releases == ("0.9.0",)


@pytest.mark.parametrize("command", ["apply", "status"])
def test_a_change_that_is_not_for_this_release_is_named(bench, graft, tmp_path, command):
    bench.site = write_wheel(tmp_path / "post", f"{RELEASE}.post1")
    bench.add({"patches/fix.patch": f"Releases: {RELEASE}\n{FIX}"})
    printed = graft(command, "--kit", bench.kit)[1]
    assert f"left out  patches/fix.patch (it is for vLLM {RELEASE})" in printed


def test_a_pin_holds_on_any_build_with_the_same_file(bench, tmp_path):
    bench.site = write_wheel(tmp_path / "a", "0.36.1rc1.dev12+g1234567")
    bench.add({"vendor_overrides/vllm/core.py": FIXED_CORE}).pin()
    bench.site = write_wheel(tmp_path / "b", "0.36.1rc1.dev13+g7654321")
    assert bench.apply().changed
    bench.site = write_wheel(tmp_path / "c", "0.36.1rc1.dev14")
    write_files(bench.site, {"vllm/core.py": CORE + "MORE = 1\n"})
    assert "not as on 0.36.1rc1.dev12" in str(bench.refusal())


WHOLE = {
    "patches/series": "fix.patch\n",
    "patches/fix.patch": FIX,
    f"patches/{RELEASE}/series": "",
    "vendor_overrides/vllm/config/deep/new.py": "A = 1\n",
    "tests/test_it.py": "",
}


@pytest.mark.parametrize("folder", sorted({os.path.dirname(name) for name in WHOLE}))
def test_the_kit_is_found_from_any_folder_in_it(bench, graft, monkeypatch, folder):
    before = fingerprint(bench.add(WHOLE).kit)
    monkeypatch.chdir(bench.kit / folder)
    assert graft("pin")[0] == 0
    assert set(fingerprint(bench.kit)) - set(before) <= {"graft.lock"}
    assert "Applied 2 changes" in graft("apply")[1]


@pytest.mark.parametrize("command", [["apply"], ["add", "other.patch"]])
def test_a_part_of_a_kit_is_not_taken_for_it(bench, graft, command):
    status, printed = graft(*command, "--kit", bench.add(WHOLE).kit / "patches")
    assert status == 2 and f"pass --kit {bench.kit}" in printed


def test_a_home_folder_with_patches_is_not_the_kit_of_all_below_it(tmp_path, monkeypatch):
    write_files(tmp_path, {"patches/mine/patches/a.patch": FIX, "project/main.py": ""})
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path / "project")
    assert default_kit() == shipped_kit()
    monkeypatch.chdir(tmp_path / "patches/mine/patches")
    assert default_kit() == tmp_path / "patches/mine"


def test_falling_back_to_our_kit_among_diffs_is_said(graft, tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path / "downloads", {"fix.patch": FIX}))
    assert "is not a kit until `graft pin`" in graft("apply")[1]


def test_a_link_that_leads_back_up_is_refused(bench):
    bench.add({"vendor_overrides/vllm/new.py": ""})
    (bench.kit / "vendor_overrides/vllm/again").symlink_to("..")
    assert "again: this link leads to a folder that holds it" in str(bench.refusal())


@pytest.mark.parametrize(
    "sizes",
    [
        {"vendor_overrides/vllm/a.so": 1500 << 20},
        {"vendor_overrides/vllm/a.py": MAX_SOURCE_BYTES + 1},
        {"vendor_overrides/vllm/a.so": 1, "vendor_overrides/vllm/b.so": MAX_KIT_BYTES},
        {"graft.lock": 1500 << 20},
    ],
)
def test_a_file_over_a_limit_is_refused_unread(bench, sizes):
    for name, size in sizes.items():
        os.truncate(bench.add({name: ""}).kit / name, size)
    result = subprocess.run(
        [sys.executable, "-m", "vllm_graft", "apply", "--kit", bench.kit, "--site", bench.site],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (200 << 20, 200 << 20)),
    )
    assert result.returncode == 1 and "over the limit of" in result.stderr and name in result.stderr


def test_an_older_python_is_told_so():
    code = "import sys; sys.version_info = (3, 9, 18); import vllm_graft.cli"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stderr.startswith("error: graft needs Python 3.10")


FOLDERS = [
    *["patches/", "vendor_overrides/vllm/", "vendor_overrides/vllm/config/"] * 4,
    *["", "patches/old/", "patches/vllm/", "patches/.hidden/", f"patches/{RELEASE}/"],
    *["patches/1.2/", f"patches/v{RELEASE}/", "vendor_overrides/", "Patches/", "overrides/vllm/"],
    *["vllm/", "vendor_overrides/flashinfer/", f"vendor_overrides/{RELEASE}/vllm/"],
]
NAMES = ["{}", "{}", "{}", "#{}", ".{}", "{}~", "{}.orig", "{}.txt", "#{}#", "a b {}", "{}.md"]
HEADERS = ["", "", "", "Releases: 1.2", "Releases: 9.9.9", f"Releases: {RELEASE}.post1"]


def random_kit(rng: random.Random) -> dict[str, str]:
    """Each file holds a mark of its own, which the install has if the file was applied."""
    files = {}
    for number in range(rng.randint(1, 5)):
        folder, header, line = rng.choice(FOLDERS), rng.choice(HEADERS), f"MARK_{number} = 1\n"
        is_diff = rng.random() < (0.15 if "overrides" in folder else 0.85)
        if folder in ("", "Patches/") or (is_diff and folder != "vllm/"):
            name = f"{number}{rng.choice(['.patch', '.diff', '.PATCH'])}"
            text = f"{header}\n{unified(f'vllm/added_{number}.py', None, line)}"
        else:
            name, text = f"module_{number}.py", f"# {header}\n{line}"
        files[
            folder + rng.choice(NAMES if folder not in ("", "Patches/") else NAMES[:6]).format(name)
        ] = text
    return files


@pytest.mark.parametrize("seed", range(4))
def test_each_file_of_a_random_kit_is_applied_refused_or_named(tmp_path, capsys, monkeypatch, seed):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    rng, fates = random.Random(seed), set()
    bench = Bench(tmp_path)
    stock = fingerprint(write_neighbour(bench.site))
    for _ in range(60):
        shutil.rmtree(bench.kit)
        files = random_kit(rng)
        (bench.add(files).kit / "patches").mkdir(exist_ok=True)
        status = main(["apply", "--json", "--kit", str(bench.kit), "--site", str(bench.site)])
        report = json.loads(capsys.readouterr().out)
        if status:
            blamed = [error["change"] or "patches/1.2/" for error in report["errors"]]
            assert all(any(name.startswith(b) for name in files) for b in blamed), (files, report)
            assert fingerprint(bench.site) == stock
            fates.add("refused")
            continue
        applied = {change["name"]: change["files"] for change in report["changes"]}
        named = [found["name"] for found in report["left_out"]]
        for number, name in enumerate(files):
            if name in applied:
                assert f"MARK_{number} = 1" in bench.read(applied[name][0]), files
            else:
                assert any(name == n or (n[-1] == "/" and name.startswith(n)) for n in named), files
            fates.add("applied" if name in applied else "named")
        bench.revert()
    assert fates == {"applied", "refused", "named"}
