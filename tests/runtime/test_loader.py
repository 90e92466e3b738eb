"""The loader in a small tree, in a Python that has nothing but that tree."""

import pytest

from tests.install.sites import CORE, FIX, Bench, run_python
from tests.kit.builders import EXTENDING_OVERRIDE, write_files


@pytest.fixture
def patched(tmp_path) -> Bench:
    bench = Bench(tmp_path)
    bench.add({"patches/a.patch": FIX, "vendor_overrides/vllm/core.py": EXTENDING_OVERRIDE}).pin()
    bench.apply()
    return bench


def output(bench: Bench, code: str, **environment: str) -> str:
    result = run_python(bench.site, code, **environment)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_an_override_extends_the_patched_stock_module(patched):
    assert (
        output(patched, "from vllm import core; print(core.step_5(), core.EXTENDED)") == "50 True"
    )


def test_stock_definitions_keep_their_source_and_pickle(patched):
    code = (
        "import inspect, pickle; from vllm.core import step_5 as f\n"
        "assert pickle.loads(pickle.dumps(f)) is f; print(inspect.getsource(f))"
    )
    assert output(patched, code) == "def step_5():\n    return 50"


def test_the_kept_file_is_not_a_module(patched):
    code = "import pkgutil, vllm; print(*(m.name for m in pkgutil.iter_modules(vllm.__path__)))"
    assert output(patched, code) == "_graft config core envs"


@pytest.mark.parametrize(
    "source", ["", '"""Doc."""', "from __future__ import annotations\n@id\nclass A: ...\n"]
)
def test_the_check_runs_under_any_package_init(patched, source):
    patched.add({"vendor_overrides/vllm/__init__.py": source}).pin()
    patched.apply()
    assert output(patched, "import sys, vllm; print('vllm._graft' in sys.modules)") == "True"


def test_the_digest_is_registered_whatever_the_environment_says_and_after_a_reload(patched):
    code = (
        "import importlib, vllm.envs as envs; importlib.reload(envs)\n"
        "print(envs.environment_variables['VLLM_GRAFT_DIGEST']())"
    )
    assert output(patched, code, VLLM_GRAFT_DIGEST="other") == patched.status().digest


@pytest.mark.parametrize(
    ("path", "content", "cause"),
    [
        ("vllm/core.stock.py", CORE, "vllm/core.stock.py has changed"),
        ("vllm/_graft/state.json", "{", "cannot be read"),
    ],
)
def test_a_tree_that_is_not_the_kit_does_not_import(patched, path, content, cause):
    write_files(patched.site, {path: content})
    result = run_python(patched.site, "try:\n import vllm\nexcept ImportError: pass")
    assert result.returncode == 1
    assert cause in result.stderr
    assert f"graft status --site {patched.site}" in result.stderr
