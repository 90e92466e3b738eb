"""What each layer of the package may import."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

from vllm_graft.kit.reader import PACKAGE_DIR

_TOOL = {
    "kit",
    "install",
    "symbols",
    "authoring",
    "cli",
    "errors",
    "child",
    "http_client",
    "runtime",
}
# For each layer, the others that it may import.
ALLOWED = {
    "runtime": set(),
    "kernels": set(),
    "adapters": {"kernels", "runtime"},
    "kit": {"errors", "runtime"},
    "install": {"errors", "runtime", "kit"},
    "symbols": {"errors", "runtime", "kit", "install"},
    "authoring": _TOOL - {"cli"},
    "cli": _TOOL | {"verify", "warm"},
}


def imports(layer, *, at_import=False):
    """Each file of the layer with a module that it imports."""
    for path in (PACKAGE_DIR / layer).rglob("*.py"):
        tree = ast.parse(path.read_bytes())
        for node in tree.body if at_import else ast.walk(tree):
            if isinstance(node, ast.Import):
                yield from ((path.name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield from ((path.name, f"{node.module}.{alias.name}") for alias in node.names)


def from_package(found, package):
    return {(file, name) for file, name in found if name.partition(".")[0] == package}


@pytest.mark.parametrize("layer", ALLOWED)
def test_a_layer_imports_only_those_below_it(layer):
    ours = from_package(imports(layer), "vllm_graft")
    allowed = ALLOWED[layer] | ({layer} - {"runtime"})  # The runtime is copied under another name.
    assert not {(file, name) for file, name in ours if name.split(".")[1] not in allowed}


def test_the_runtime_needs_the_standard_library_alone_at_import():
    found = imports("runtime", at_import=True)
    assert not [name for _, name in found if name.split(".")[0] not in sys.stdlib_module_names]


def test_kernels_and_adapters_import_nothing_of_vllms_own():
    assert not from_package(imports("kernels"), "vllm")
    taken = from_package(imports("adapters"), "vllm")
    assert {(file, name.split(".")[1]) for file, name in taken} == {("graft.py", "_graft")}


def test_no_adapter_matches_a_class_by_its_name():
    for path in (PACKAGE_DIR / "adapters").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            assert not (isinstance(node, ast.Compare) and "__name__" in ast.unparse(node)), path


def test_only_the_benchmarks_own_tests_import_them():
    root = Path(__file__).parents[1]
    their_tests = ("tests/benchmarks/", "tests/load/", "tests/caches/test_benchmark.py")
    for path in (*root.glob("tests/**/*.py"), *root.glob("scripts/**/*.py")):
        if not (name := path.relative_to(root).as_posix()).startswith(their_tests):
            found = re.search(r"(?m)^ *(from|import) benchmarks\b", path.read_text())
            assert not found, f"{name}: what tests share with benchmarks belongs in scripts/harness"


def test_apply_needs_the_standard_library_alone(tmp_path):
    from tests.kit.builders import unified, write_files

    metadata = {"vllm-1.0.dist-info/METADATA": "Name: vllm\nVersion: 1.0\n"}
    site = write_files(tmp_path / "site", {"vllm/__init__.py": "", **metadata})
    kit = write_files(tmp_path / "kit", {"patches/a.diff": unified("vllm/a.py", None, "A = 1\n")})
    (tmp_path / "vllm_graft").symlink_to(PACKAGE_DIR)
    with_kit = ([name, "--kit", kit] for name in ("pin", "apply", "status"))
    for command in (*with_kit, ["revert"]):
        python = [sys.executable, "-S", "-E", "-B", "-m", "vllm_graft"]
        subprocess.run([*python, *command, "--site", site], cwd=tmp_path, check=True)
        assert Path(site, "vllm/a.py").exists() == (command[0] in ("apply", "status"))
