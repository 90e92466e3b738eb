"""Finding the install that an interpreter serves from, and living with its installer."""

import subprocess
import venv
import zipfile

import pytest

from tests.install.sites import FIX, RELEASE, STOCK, fingerprint, write_wheel
from tests.kit.builders import unified, write_files
from vllm_graft.errors import GraftError, UsageError
from vllm_graft.install import find_install, install_at
from vllm_graft.install.locate import rival_python


@pytest.fixture
def bare_python(tmp_path, monkeypatch) -> str:
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv.create(tmp_path / "venv", symlinks=True)
    return str(tmp_path / "venv/bin/python")


def test_the_first_on_the_path_is_chosen_and_the_others_are_named(
    tmp_path, monkeypatch, bare_python
):
    first, second, here = (write_wheel(tmp_path / name) for name in ("first", "second", "here"))
    monkeypatch.setenv("PYTHONPATH", f"{first}:{second}")
    monkeypatch.chdir(here)
    install = find_install(bare_python)
    assert (install.site, install.other_copies) == (first, (second, here))


def test_an_interpreter_without_vllm_is_refused(bare_python):
    with pytest.raises(GraftError, match="vLLM is not installed for"):
        find_install(bare_python)


@pytest.mark.parametrize("launcher", ["#!{}\n", "#!/bin/sh\n'''exec' '{}' \"$0\" \"$@\"\n"])
def test_the_vllm_command_shows_which_install_serves(
    bench, tmp_path, monkeypatch, bare_python, launcher
):
    (served,) = tmp_path.glob("venv/lib/*/site-packages")
    write_wheel(served)
    write_files(tmp_path, {"bin/vllm": launcher.format(bare_python)})
    (tmp_path / "bin/vllm").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    assert rival_python(install_at(bench.site)) == bare_python
    assert rival_python(install_at(served)) is None

    venv.create(tmp_path / "tool", symlinks=True)
    with pytest.raises(GraftError) as caught:
        find_install(str(tmp_path / "tool/bin/python"))
    assert f"--python {bare_python}" in caught.value.problems[0].hint


def test_a_source_tree_is_refused(tmp_path, monkeypatch, bare_python):
    monkeypatch.setenv("PYTHONPATH", str(write_files(tmp_path / "checkout", STOCK)))
    with pytest.raises(GraftError, match="editable"):
        find_install(bare_python)


def test_the_package_folder_is_not_taken_for_the_site(bench):
    with pytest.raises(UsageError) as caught:
        install_at(bench.site / "vllm")
    assert caught.value.problems[0].hint == f"pass --site {bench.site}"


def test_a_vendors_suffix_counts_as_its_release(tmp_path):
    install = install_at(write_wheel(tmp_path, "0.22.1+corex"))
    assert (install.version, install.release) == ("0.22.1+corex", "0.22.1")


def test_metadata_of_two_versions_is_settled_by_the_package(bench):
    write_wheel(bench.site, "2.0.0")
    with pytest.raises(GraftError, match="several vLLM versions"):
        install_at(bench.site)
    write_files(bench.site, {"vllm/_version.py": "__version__ = version = '2.0.0'\n"})
    assert install_at(bench.site).record == "vllm-2.0.0.dist-info/RECORD"


def test_pip_force_reinstall_leaves_stock_and_the_kit_applies_again(bench, tmp_path, bare_python):
    if subprocess.run([bare_python, "-m", "ensurepip"], capture_output=True).returncode:
        pytest.skip("this Python has no ensurepip")
    tags = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    metadata = f"Metadata-Version: 2.1\nName: vllm\nVersion: {RELEASE}\n"
    info = f"vllm-{RELEASE}.dist-info"
    write_files(bench.site, {f"{info}/WHEEL": tags, f"{info}/METADATA": metadata})
    wheel = tmp_path / f"vllm-{RELEASE}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for path in filter(lambda path: path.is_file(), bench.site.rglob("*")):
            archive.write(path, path.relative_to(bench.site))

    def pip_install() -> set[str]:
        pip = [bare_python, "-m", "pip", "--no-cache-dir", "--disable-pip-version-check"]
        subprocess.run([*pip, "install", "--no-index", "--force-reinstall", wheel], check=True)
        return set(fingerprint(find_install(bare_python).site / "vllm"))

    stock = pip_install()
    bench.site = find_install(bare_python).site
    bench.add({"patches/a.patch": FIX + unified("vllm/extra/new.py", None, "A = 1\n")}).apply()
    subprocess.run([bare_python, "-c", "import vllm.extra.new"], check=True)
    assert pip_install() == stock
    assert bench.status().state == "stock"
    bench.apply()
    assert bench.status().state == "applied"
