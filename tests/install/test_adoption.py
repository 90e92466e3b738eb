"""Folders that users already have become kits with `graft pin` alone."""

import shutil
import subprocess

import pytest

from tests.install.sites import CORE, FIX, FIXED_CORE, STOCK, fingerprint, write_wheel
from tests.kit.builders import unified, write_files
from vllm_graft.cli import main
from vllm_graft.kit import read_kit

MODEL = "class Model:\n    size = 2\n"
RESIZE = unified("vllm/config/model.py", STOCK["vllm/config/model.py"], MODEL)
BY_DIFF = {"fix.patch": FIX, "resize.diff": RESIZE}
BY_COPY = {"core.py": FIXED_CORE, "config/model.py": MODEL}
EXTRAS = {"README.md": "", "Dockerfile": "", "apply.sh": "", ".git/config": ""}


def below(folder: str, files: dict[str, str]) -> dict[str, str]:
    return {f"{folder}/{name}": text for name, text in files.items()}


QUILT = {
    "series": "# ours\nfix -p1\nold/shrink.patch -p1 -R\n#slow.patch\n",
    "fix": FIX,
    "old/shrink.patch": unified("vllm/config/model.py", MODEL, STOCK["vllm/config/model.py"]),
    "slow.patch": FIX.replace("50", "51"),
}
FOLDERS = {
    "quilt project": below("patches", QUILT) | {".pc/fix/vllm/core.py": "", "vllm/core.py": ""},
    "quilt's patches folder": QUILT,
    "diffs alone": BY_DIFF,
    "vendor_overrides/vllm": below("vendor_overrides/vllm", BY_COPY),
    "vendor_overrides within the package": below("vendor_overrides", BY_COPY),
    "overrides under vllm": below("vllm", BY_COPY),
    "overrides with the package's __init__": below(
        "vllm", {"core.py": FIXED_CORE, "__init__.py": ""}
    )
    | {"a.diff": RESIZE},
    "overrides within the package": BY_COPY,
    "diffs beside overrides": {"fix.patch": FIX, "vllm/config/model.py": MODEL},
    "diffs beside modules": {"fix.patch": FIX, "config/model.py": MODEL},
    "diffs beside a script": BY_DIFF | {"apply.py": ""},
    "patches/ beside overrides": {"patches/fix.patch": FIX, "vllm/config/model.py": MODEL},
}


@pytest.fixture
def graft(bench, monkeypatch):
    (bench.kit / "patches").rmdir()
    monkeypatch.chdir(bench.kit)
    return lambda command: main([command, "--site", str(bench.site)])


@pytest.mark.parametrize("files", FOLDERS.values(), ids=FOLDERS)
def test_pin_makes_a_kit_of_it_and_moves_nothing(bench, graft, files):
    before = fingerprint(bench.add(files | EXTRAS).kit)
    assert [graft("pin"), graft("apply"), graft("status")] == [0, 0, 0]
    assert (bench.read("vllm/core.py"), bench.read("vllm/config/model.py")) == (FIXED_CORE, MODEL)
    assert len(bench.status().changes) == 2 + ("vllm/__init__.py" in files)
    assert before.items() <= fingerprint(bench.kit).items()


@pytest.mark.parametrize("files", FOLDERS.values(), ids=FOLDERS)
def test_it_keeps_its_changes_when_it_gains_the_kits_own_folders(bench, graft, files):
    bench.add(files)
    graft("pin")
    before = read_kit(bench.kit).changes_for("1.2.3")
    bench.add({"patches/1.2.3/a.patch": FIX, "vendor_overrides/1.2.3/vllm/new.py": ""})
    if "vendor_overrides/core.py" not in files:
        bench.add({"vendor_overrides/vllm/other.py": ""})
    assert set(before) < set(read_kit(bench.kit).changes_for("1.2.3"))


@pytest.mark.parametrize(
    "beside", [{"vllm/__init__.py": ""}, {"vllm/vllm/core.py": ""}, {"downloads/a.patch": FIX}]
)
def test_what_lies_beside_a_kits_own_folders_is_no_part_of_it(bench, beside):
    assert bench.add(beside).apply().plan.changes == []


def test_a_site_or_a_project_is_not_taken_for_overrides(bench, graft):
    bench.add({"pyproject.toml": "", "app/main.py": ""})
    assert graft("pin") == 2
    write_wheel(bench.kit)
    assert graft("pin") == 2


@pytest.mark.parametrize(
    ("name", "cause"), [("model.py", "meant for vllm/config/model.py"), ("torch/a.py", "lacks")]
)
def test_a_file_that_does_not_show_its_place_does_not_become_a_new_module(bench, name, cause):
    assert cause in str(bench.add({f"vendor_overrides/{name}": MODEL}).refusal("pin"))


def test_an_override_at_a_path_that_upstream_has_left_draws_a_warning(bench):
    bench.add({"vendor_overrides/vllm/lonely/envs.py": STOCK["vllm/envs.py"] + "A = 1\n"}).pin()
    assert "much like vllm/envs.py" in bench.warnings[0]
    assert "much like vllm/envs.py" in bench.apply().plan.changes[0].notes[0]


def test_an_override_that_was_copied_in_by_hand_is_pinned_to_the_wheels_file(bench):
    write_files(bench.site, {"vllm/core.py": FIXED_CORE})
    bench.add({"vendor_overrides/vllm/core.py": FIXED_CORE}).pin()
    bench.apply()
    write_wheel(bench.site)
    assert bench.read("vllm/core.py") == CORE
    bench.apply()
    assert bench.read("vllm/core.py") == FIXED_CORE


@pytest.mark.skipif(not shutil.which("quilt"), reason="needs quilt")
@pytest.mark.parametrize(("top", "prefix"), [("site", "vllm/"), ("site/vllm", "")])
@pytest.mark.parametrize("style", ["-p1", "-p0", "-pab"])
def test_a_series_that_quilt_made(bench, tmp_path, top, prefix, style):
    write_wheel(tmp_path / "work/site")
    project = tmp_path / "work" / top
    (project / "patches").mkdir()

    def quilt(*arguments: str) -> None:
        subprocess.run(["quilt", "--quiltrc=-", *arguments], cwd=project, check=True)

    for number, (path, text) in enumerate([*BY_COPY.items(), ("config/new.py", "A = 1\n")]):
        quilt("new", f"change-{number}")
        quilt("add", prefix + path)
        write_files(project, {prefix + path: text})
        quilt("refresh", style)
    bench.kit = project
    bench.pin()
    assert len(bench.apply().plan.changes) == 3
    assert [bench.read(f"vllm/{path}") for path in BY_COPY] == list(BY_COPY.values())
    assert bench.read("vllm/config/new.py") == "A = 1\n"
