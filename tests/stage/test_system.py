"""What a fresh machine needs is what the README names, and is checked before any download."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.kit.builders import write_files
from tests.stage.checkout import ROOT, run

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")


def machine_without(folder, *programs):
    """A PATH with this machine's other programs."""
    folder.mkdir()
    for program in Path("/usr/bin").iterdir():
        if program.name not in ("python3", *programs):
            (folder / program.name).symlink_to(program)
    if "python3" not in programs:
        (folder / "python3").symlink_to(os.path.realpath(sys.executable))
    return str(folder)


@pytest.mark.parametrize(
    ("target", "programs", "packages"),
    [
        ("run", ["g++"], "g++"),
        ("test", ["g++", "flock"], "g++ util-linux"),
        ("test", ["python3"], "python3 python3-dev python3-venv"),
    ],
)
def test_all_that_is_missing_is_named_before_any_download(tmp_path, target, programs, packages):
    path = machine_without(tmp_path / "bin", *programs)
    result = run("make", target, PATH=path, XDG_CACHE_HOME=str(tmp_path / "cache"))
    assert result.returncode != 0
    assert f"sudo apt-get install {packages}\n" in result.stdout
    assert not (tmp_path / "cache").exists()


def test_a_python_without_its_headers_and_venv_module_is_named(tmp_path):
    lacking = {
        "ensurepip.py": "raise ImportError",
        "sitecustomize.py": "import sysconfig; sysconfig.get_path = lambda name: '/nowhere'",
    }
    path = str(write_files(tmp_path / "python", lacking))
    result = run("make", "run", PYTHONPATH=path, XDG_CACHE_HOME=str(tmp_path / "cache"))
    assert "sudo apt-get install python3-dev python3-venv\n" in result.stdout
    assert not (tmp_path / "cache").exists()


def test_the_readme_names_every_package_that_is_asked_for_or_that_ci_installs(tmp_path):
    path = machine_without(tmp_path / "bin", "make", "g++", "python3")
    asked = run("bash", "-c", "source scripts/common.sh; missing_packages", PATH=path).stdout
    named = re.search(r"apt-get install ([^`\n]+)", (ROOT / "README.md").read_text())[1]
    assert set(asked.split()) == set(named.split())
