"""What a process checks of itself, in a small tree."""

import os
import py_compile
import shutil
import subprocess
import sys

import pytest

from tests.install.sites import FIX, Bench, run_python
from tests.kit.builders import EXTENDING_OVERRIDE, unified, write_files
from vllm_graft.kit.reader import PACKAGE_DIR

CHECK = "from vllm._graft.checks import check_process; check_process('rank 3')"
ATTACH = "from vllm._graft.kernels import attach; attach('probe', {})"


@pytest.fixture
def patched(tmp_path) -> Bench:
    bench = Bench(tmp_path)
    lazy = unified("vllm/lazy.py", None, "VALUE = 1\n")
    bench.add({"patches/a.patch": FIX, "patches/b.patch": lazy})
    bench.add({"vendor_overrides/vllm/config/model.py": EXTENDING_OVERRIDE}).pin()
    bench.apply()
    return bench


def refusal(bench: Bench, code: str, **environment: str) -> str:
    result = run_python(bench.site, code, **environment)
    message = result.stderr.strip().rpartition("\n")[2]
    assert "BrokenInstallError" in message, result.stderr
    return message


@pytest.mark.parametrize(
    ("path", "module"),
    [("vllm/lazy.py", "vllm.lazy"), ("vllm/config/model.stock.py", "vllm.config.model")],
)
def test_a_file_changed_after_the_start_is_never_run(patched, path, module):
    code = f"import vllm, pathlib; pathlib.Path({path!r}).write_text('exit(0)'); import {module}"
    assert f"{path} has changed" in refusal(patched, code)


def test_bytecode_of_other_source_is_not_loaded(patched, tmp_path):
    (tmp_path / "other.py").write_text("VALUE = 2\n")
    py_compile.compile(
        tmp_path / "other.py",
        patched.site / f"vllm/__pycache__/lazy.{sys.implementation.cache_tag}.pyc",
        invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH,
    )
    assert run_python(patched.site, "import vllm.lazy; print(vllm.lazy.VALUE)").stdout == "1\n"


def test_a_module_from_another_folder_is_refused(patched, tmp_path):
    write_files(tmp_path, {"plugin/lazy.py": "VALUE = 1\n"})
    assert run_python(patched.site, f"import vllm.lazy; {CHECK}").returncode == 0
    shadow = f"import vllm; vllm.__path__.insert(0, {str(tmp_path / 'plugin')!r})"
    message = refusal(patched, f"{shadow}; import vllm.lazy; {CHECK}")
    assert "rank 3 on " in message
    assert "plugin/lazy.py in place of the kit's vllm/lazy.py" in message


def test_another_import_hook_still_sees_the_modules(patched):
    code = """
import importlib.machinery, importlib.util, sys
class Vendor(importlib.machinery.SourceFileLoader):
    busy = False
    @classmethod
    def find_spec(cls, name, path, target=None):
        if name in ("vllm.lazy", "vllm.envs") and not cls.busy:
            cls.busy = True
            spec = importlib.util.find_spec(name)
            cls.busy, spec.loader = False, cls(name, spec.origin)
            return spec
    def exec_module(self, module):
        super().exec_module(module)
        module.VENDOR = True
sys.meta_path.insert(0, Vendor)
from vllm import envs, lazy
print(lazy.VENDOR, envs.VENDOR, "VLLM_GRAFT_DIGEST" in envs.environment_variables)
"""
    assert run_python(patched.site, code).stdout == "True True True\n"


def test_a_kit_applied_after_the_import_is_refused(patched):
    (patched.kit / "patches/a.patch").unlink()
    graft = [sys.executable, "-m", "vllm_graft", "apply", "--kit", str(patched.kit), "--site", "."]
    code = f"import subprocess, vllm; subprocess.run({graft}, check=True); {CHECK}"
    message = refusal(patched, code, PYTHONPATH=f"{patched.site}:{PACKAGE_DIR.parent}")
    assert "another kit was applied after vLLM was imported, changing vllm/core.py" in message


def test_a_refusing_child_does_not_hang_the_parent_that_spawns_it(patched, tmp_path):
    program = """
import multiprocessing, pathlib, vllm
if __name__ == "__main__":
    pathlib.Path(vllm.core.__file__).write_text("")
    child = multiprocessing.get_context("spawn").Process(
        target=len, args=("larger than a pipe" * 100_000,), name="VllmWorker-2"
    )
    child.start()
    child.join()
"""
    write_files(tmp_path, {"program.py": program})
    result = subprocess.run(
        [sys.executable, tmp_path / "program.py"],
        env=os.environ | {"PYTHONPATH": str(patched.site)},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert "process VllmWorker-2 on " in result.stderr
    assert "vllm/core.py has changed" in result.stderr


class TestThePackage:
    @pytest.fixture
    def package(self, patched):
        """vllm_graft beside vLLM, with an adapter that needs no torch. It applies the kit."""
        package = patched.site / "vllm_graft"
        shutil.copytree(PACKAGE_DIR, package, ignore=shutil.ignore_patterns("lib", "__pycache__"))
        write_files(package, {"adapters/probe.py": "def extend(stock):\n    print('extended')\n"})
        self.apply(patched)
        return package

    def apply(self, bench):
        arguments = ["apply", "--kit", str(bench.kit), "--site", "."]
        code = f"from vllm_graft.cli import main; raise SystemExit(main({arguments}))"
        assert run_python(bench.site, code).returncode == 0

    @pytest.mark.parametrize(
        "path", ["adapters/moe.py", "kernels/moe/up.cu", "runtime/hooks.py", "kernels/new.py"]
    )
    def test_other_sources_do_not_run_until_the_kit_is_applied_again(self, patched, package, path):
        assert run_python(patched.site, ATTACH).stdout == "extended\n"
        with (package / path).open("a") as source:
            source.write("\n")
        message = refusal(patched, ATTACH)
        assert f"it differs in vllm_graft/{path}. Run `graft apply --site" in message
        assert path in refusal(patched, f"import vllm_graft.adapters; {CHECK}")
        self.apply(patched)
        assert run_python(patched.site, ATTACH).stdout == "extended\n"

    def test_what_an_uninstall_leaves_of_it_counts_as_no_package(self, patched, package):
        shutil.rmtree(package)
        write_files(package, {"kernels/lib/libgraft.so": ""})
        code = f"import logging; logging.basicConfig(level='INFO'); {ATTACH}"
        result = run_python(patched.site, code)
        assert result.returncode == 0
        assert "stock code runs for all kernels: the vllm-graft package is not" in result.stderr

    def test_it_is_not_judged_where_none_of_it_runs(self, patched, package):
        write_files(package, {"adapters/moe.py": ""})
        result = run_python(patched.site, f"{ATTACH}; {CHECK}", VLLM_GRAFT_KERNELS="0")
        assert (result.returncode, result.stdout) == (0, "")


def test_outcomes_are_recorded_once_each(patched):
    code = """
from vllm._graft.kernels import report_in_use, report_stock, settled_outcomes
report_in_use("the MoE kernel", "in 3 layers")
report_stock("the MoE kernel", "it is too wide")
report_stock("the MoE kernel", "it is too wide")
print([tuple(outcome.values()) for outcome in settled_outcomes()])
"""
    expected = [
        ("the MoE kernel", True, "in 3 layers"),
        ("the MoE kernel", False, "it is too wide"),
    ]
    assert run_python(patched.site, code).stdout == f"{expected}\n"


def test_a_kernel_is_said_to_run_only_once_it_has_been_launched(patched):
    code = """
from vllm._graft.kernels import note_launch, report_ready, settled_outcomes
class Layer: pass
layers = [Layer(), Layer(), Layer()]
report_ready("ours", "for all", layers)
for launched in ([], [Layer()], layers[:2]):
    for layer in launched:
        note_launch("ours", layer)
    print(*settled_outcomes()[0].values())
"""
    assert run_python(patched.site, code).stdout.splitlines() == [
        *["ours False in 3 layers, for all True"] * 2,
        "ours True in 2 layers, for all",
    ]
