"""The wheel, and installing it without pip or uv."""

import importlib.metadata
import shutil
import sys
import zipfile

import pytest

from tests.install.sites import fingerprint
from tests.kit.builders import write_files
from tests.stage.checkout import copy_checkout, run
from vllm_graft.stage.package import BuildError, build_wheel, install_wheel


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    leftovers = {
        "src/vllm_graft/kernels/lib/libgraft.so": "compiled",
        "src/vllm_graft/kernels/lib/build.json": "{}",
        "vendor_overrides/vllm/__pycache__/x.pyc": "",
    }
    return write_files(copy_checkout(tmp_path_factory.mktemp("checkout")), leftovers)


@pytest.fixture(scope="module")
def wheel(checkout, tmp_path_factory):
    before = fingerprint(checkout)
    wheel = build_wheel(checkout, tmp_path_factory.mktemp("wheel"))
    assert fingerprint(checkout) == before, "the build wrote into the checkout"
    return wheel


def test_the_wheel_holds_the_sources_and_the_kit_and_nothing_built(checkout, wheel):
    files = {str(p.relative_to(checkout)) for p in checkout.rglob("*") if p.is_file()}
    files -= {"pyproject.toml", "setup.py"}
    expected = {
        name.removeprefix("src/") if name.startswith("src/") else f"vllm_graft/shipped_kit/{name}"
        for name in files
        if "/kernels/lib/" not in name and "__pycache__" not in name
    }
    assert {n for n in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in n} == expected


def test_a_deleted_diff_does_not_survive_in_the_build_folder(tmp_path):
    checkout = write_files(copy_checkout(tmp_path), {"patches/old.patch": ""})
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    shipped = []
    for _ in range(2):
        assert run(sys.executable, "-c", build, cwd=checkout).returncode == 0
        (wheel,) = checkout.glob("dist/*.whl")
        names = zipfile.ZipFile(wheel).namelist()
        shipped.append("vllm_graft/shipped_kit/patches/old.patch" in names)
        (checkout / "patches/old.patch").unlink(missing_ok=True)
    assert shipped == [True, False]


def test_an_install_replaces_the_last_one_and_touches_nothing_else(wheel, tmp_path):
    others = {"bin/other": "program", "other/__init__.py": "package"}
    fresh, used = write_files(tmp_path / "fresh", others), write_files(tmp_path / "used", others)
    earlier = {
        "vllm_graft/removed.py": "",
        "vllm_graft/kernels/lib/old.so": "",
        "bin/old-graft": "",
        "vllm_graft-0.0.1.dist-info/RECORD": "vllm_graft/removed.py,,\nbin/old-graft,,\n",
    }
    write_files(used, earlier)
    install_wheel(wheel, fresh)
    install_wheel(wheel, used)
    assert fingerprint(used) == fingerprint(fresh)
    assert {name: (used / name).read_text() for name in others} == others


def test_the_record_lists_every_file(wheel, tmp_path):
    installed = install_wheel(wheel, tmp_path)
    on_disk = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()}
    assert {str(file) for file in installed.files} == on_disk


def test_graft_runs_in_an_environment_without_pip_whose_path_has_a_space(wheel, tmp_path):
    environment = tmp_path / "my env"
    assert run(sys.executable, "-m", "venv", "--without-pip", environment).returncode == 0
    (site,) = environment.glob("lib/python*/site-packages")
    unpacked = tmp_path / "unpacked"
    shutil.unpack_archive(wheel, unpacked, "zip")
    code = (
        "import sys, pathlib, vllm_graft.stage.package as package;"
        "package.install_wheel(*map(pathlib.Path, sys.argv[1:]))"
    )
    run(environment / "bin/python", "-c", code, wheel, site, PYTHONPATH=str(unpacked))

    (info,) = site.glob("*.dist-info")
    version = importlib.metadata.Distribution.at(info).version
    assert run(environment / "bin/graft", "--version", PYTHONPATH="").stdout == f"graft {version}\n"


def test_a_failed_build_shows_why(tmp_path):
    checkout = write_files(tmp_path / "checkout", {"setup.py": "raise SystemExit('no good')"})
    with pytest.raises(BuildError, match="no good"):
        build_wheel(checkout, tmp_path)
