"""An install is judged by its files, however they came to be there."""

import shutil
import sys

import pytest

from tests.install.sites import (
    FIX,
    FIXED_CORE,
    NEIGHBOUR_FIX,
    STOCK,
    fingerprint,
    run_python,
    untrue_rows,
    write_neighbour,
    write_wheel,
)
from tests.kit.builders import EXTENDING_OVERRIDE, unified, write_files
from vllm_graft.cli import main
from vllm_graft.install import find_install, install_at, status
from vllm_graft.kit import read_kit

KIT = {
    "patches/a.patch": FIX + unified("vllm/extra/new.py", None, "NEW = 1\n"),
    "patches/b.patch": "diff --git a/vllm/envs.py b/vllm/envs.py\n"
    "old mode 100644\nnew mode 100755\n",
    "vendor_overrides/vllm/config/model.py": EXTENDING_OVERRIDE,
}


def copy_patched_package(bench, target):
    """As `COPY --from=patched .../vllm .../vllm` does. The bench then stands for the target."""
    bench.add(KIT).pin()
    bench.apply()
    shutil.copytree(bench.site / "vllm", target / "vllm", dirs_exist_ok=True)
    bench.site = target


@pytest.mark.parametrize("applies_again", [False, True])
def test_a_patched_package_that_was_copied_over_stock_is_recognised(bench, tmp_path, applies_again):
    stock = fingerprint(write_wheel(tmp_path / "image"))
    copy_patched_package(bench, tmp_path / "image")
    assert run_python(bench.site, "import vllm; print(vllm.core.step_5())").stdout == "50\n"
    assert bench.status().state == "applied"
    if applies_again:
        bench.apply()
        assert not untrue_rows(bench.site)
    assert len(bench.revert().removed) == len(KIT)
    assert fingerprint(bench.site) == stock


def test_one_that_was_copied_where_there_is_no_dist_info_is_found(bench, tmp_path, monkeypatch):
    write_wheel(bench.site, files=STOCK | {"vllm/_version.py": "__version__ = '1.2.3'\n"})
    stock = fingerprint(bench.site / "vllm")
    copy_patched_package(bench, tmp_path / "image")
    monkeypatch.setenv("PYTHONPATH", str(bench.site))
    assert find_install(sys.executable).site == bench.site
    assert bench.status().state == "applied"
    bench.revert()
    assert fingerprint(bench.site / "vllm") == stock


def test_one_that_was_copied_over_another_release_is_refused(bench, tmp_path):
    copy_patched_package(bench, write_wheel(tmp_path / "image", "1.3.0"))
    for command in ("status", "revert", "apply"):
        assert "1.2.3 was copied over vLLM 1.3.0" in str(bench.refusal(command))


def test_one_that_was_copied_over_another_kit_is_not_reverted(bench, tmp_path):
    image = write_wheel(tmp_path / "image")
    other = write_files(tmp_path / "other", {"patches/a.patch": unified("vllm/b.py", None, "\n")})
    assert main(["apply", "--kit", str(other), "--site", str(image)]) == 0
    copy_patched_package(bench, image)
    assert bench.status().state == "applied"
    assert "RECORD is that of another" in str(bench.refusal("revert"))


def test_status_all_holds_every_file_against_record(bench, capsys):
    write_files(write_neighbour(bench.site), {"vllm/core.py": STOCK["vllm/core.py"] + "\n"})
    bench.add({"patches/a.patch": FIX + NEIGHBOUR_FIX}).apply()
    write_files(bench.site, {"vllm/envs.py": "", "vllm/mounted.py": "", "vllm/envs.py~": ""})
    write_files(bench.site, {"flashinfer/jit/old.py": FIXED_CORE})
    (bench.site / "vllm/lonely/only.py").unlink()
    assert bench.status().state == "applied"
    found = status(install_at(bench.site), read_kit(bench.kit), print, every_file=True)
    assert {file.path: file.state for file in found.files if file.state != "ok"} == {
        "vllm/core.py": "edited",
        "vllm/envs.py": "edited",
        "vllm/mounted.py": "unlisted",
        "vllm/lonely/only.py": "missing",
        "flashinfer/jit/old.py": "edited",
    }
    assert main(["status", "--all", "--kit", str(bench.kit), "--site", str(bench.site)]) == 1
    assert "unlisted  vllm/mounted.py" in capsys.readouterr().out


def test_status_all_accepts_what_apply_left(bench):
    write_neighbour(bench.site)
    bench.add(KIT | {"patches/c.patch": NEIGHBOUR_FIX}).pin()
    bench.add({"patches/d.patch": unified("vllm/lonely/only.py", "ONLY = 1\n", None)}).apply()
    assert main(["status", "--all", "--kit", str(bench.kit), "--site", str(bench.site)]) == 0
