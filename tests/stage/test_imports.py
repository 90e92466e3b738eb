"""What the import check excuses, and what it does not."""

import sys

import pytest

from vllm_graft.stage.imports import check_file


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def check(source, module="changed", absent=()):
        (tmp_path / "changed.py").write_text(source)
        return check_file(tmp_path / "changed.py", module, absent)

    yield check
    sys.modules.pop("changed", None)


def test_a_module_is_run(check):
    assert check("VALUE = 7\n") == "imported"
    assert sys.modules["changed"].VALUE == 7


def test_a_file_that_is_no_module_is_compiled_and_not_run(check):
    assert check("raise SystemExit\n", module=None) == "byte-compiled"


def test_an_absent_package_does_not_excuse_a_syntax_error(check):
    with pytest.raises(SyntaxError):
        check("import not_installed\ndef broken(:\n", absent={"not_installed"})


@pytest.mark.parametrize("source", ["import json.typo\n", "from json import typo\n"])
def test_a_package_that_is_declared_absent_and_is_there_excuses_nothing(check, source):
    with pytest.raises(ImportError):
        check(source, absent={"json"})


def test_the_module_must_come_from_the_changed_file(check):
    with pytest.raises(ImportError, match="json came from"):
        check("", module="json")
