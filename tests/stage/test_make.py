"""What make passes on to the programs that it runs."""

import json
import os
import re
import shutil
import sys

import pytest

from tests.kit.builders import write_files
from tests.stage.checkout import DEFAULT_RELEASE, ROOT, run
from vllm_graft.kit import kit_digest
from vllm_graft.stage.targets import images

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")

AWKWARD = """it's "$HOME" $(error expanded) `false`; * #"""


@pytest.fixture
def arguments_of(tmp_path):
    """Runs make with a program on PATH that only records its arguments, and returns those."""

    def make(program, *arguments):
        recorder, record = tmp_path / program, tmp_path / "record.json"
        recorder.write_text(
            f"#!{sys.executable}\nimport json, sys\n"
            f"with open({str(record)!r}, 'w') as file: json.dump(sys.argv[1:], file)\n"
        )
        recorder.chmod(0o755)
        path = f"{tmp_path}:{os.environ['PATH']}"
        result = run("make", *arguments, GRAFT_ENVIRONMENT="installed", PATH=path)
        assert result.returncode == 0, result.stdout
        return json.loads(record.read_text())

    return make


@pytest.mark.parametrize("target", ["run", "serve"])
def test_model_stays_text(arguments_of, target):
    assert f"--model={AWKWARD}" in arguments_of("python3", target, f"MODEL={AWKWARD}")


@pytest.mark.parametrize(("target", "module"), [("test", "pytest"), ("bench", "benchmarks")])
def test_args_are_split_at_spaces_and_not_expanded(arguments_of, target, module):
    given = arguments_of("python3", target, "ARGS=-k 'a or b' $(HOME) * ;")
    assert given == ["-m", module, "-k", "a or b", "$(HOME)", "*", ";"]


def test_test_all_selects_slow_tests_too(arguments_of):
    assert arguments_of("python3", "test-all", "ARGS=-x") == ["-m", "pytest", "-m", "", "-x"]


def test_args_may_end_with_an_empty_word(arguments_of):
    assert arguments_of("python3", "test", "ARGS=-m ''") == ["-m", "pytest", "-m", ""]


def test_test_all_goes_on_after_a_failure_and_names_it():
    fails_on_one = "sh -c 'echo ran $$GRAFT_VLLM; test $$GRAFT_VLLM != 0.22.1'"
    result = run("make", "test-all", f"PYTHON={fails_on_one}", GRAFT_ENVIRONMENT="cached")
    assert result.returncode != 0
    assert all(f"ran {release}" in result.stdout for _, release in images("h100"))
    assert "tests failed on vLLM 0.22.1\n" in result.stdout


def test_args_with_an_open_quote_are_refused():
    result = run("make", "test", "ARGS=-k 'open", GRAFT_ENVIRONMENT="installed")
    assert result.returncode != 0
    assert "cannot split ARGS" in result.stdout


def test_the_image_is_built_with_the_kits_digest(arguments_of):
    given = arguments_of("podman", "image", "ENGINE=podman", "TARGET=h200", "BASE_IMAGE=my/base")
    assert given[:5] == ["build", "--format", "docker", "--target", "serve"]
    assert given[given.index("--tag") + 1].endswith(f"-vllm{DEFAULT_RELEASE}-h200")
    digest = kit_digest(ROOT, DEFAULT_RELEASE)
    assert {f"KIT_DIGEST={digest}", "BASE_IMAGE=my/base"} <= set(given)


def test_an_added_kit_is_in_the_digest_and_the_tag_and_its_name_stays_text(arguments_of, tmp_path):
    kit = write_files(tmp_path / f"my {AWKWARD}", {"vendor_overrides/vllm/added.py": ""})
    given = arguments_of("podman", "image", "ENGINE=podman", f"KIT={kit}/")
    assert re.fullmatch(r"vllm-graft:\S+-h100-my_it_s[\w.-]+", given[given.index("--tag") + 1])
    digest = kit_digest([ROOT, kit], DEFAULT_RELEASE)
    assert {f"KIT_DIGEST={digest}", f"ADDED_KIT={kit.name}"} <= set(given)


def test_an_added_kit_that_is_not_there_is_named():
    result = run("make", "image", "KIT=no-such-kit", "ENGINE=false")
    assert result.returncode != 0
    assert f"{ROOT}/no-such-kit" in result.stdout


def test_help_lists_every_target():
    listed = [line.split()[1] for line in run("make").stdout.splitlines()]
    assert f".PHONY: {' '.join(listed)}\n" in (ROOT / "Makefile").read_text()
