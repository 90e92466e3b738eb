"""The loader in a copy of real vLLM that was patched with `--site` alone."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.install.sites import copy_real_wheel
from tests.kit.builders import unified, write_files
from tests.proofs.model_configs import write_config
from vllm_graft import install as engine
from vllm_graft.kit import read_kit, shipped_kit

pytestmark = pytest.mark.vllm


@dataclass
class Start:
    digest: str
    log: str
    seen: dict


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    site = copy_real_wheel(tmp_path_factory.mktemp("site"))
    model = write_config(tmp_path_factory.mktemp("model"), experts=4)

    def apply_and_start(kit: Path, **variables: str) -> Start:
        plan = engine.apply(engine.install_at(site), read_kit(kit), print).plan
        result = subprocess.run(
            [sys.executable, Path(__file__).with_name("start_vllm.py"), model],
            env=os.environ | {"PYTHONPATH": str(site), "VLLM_GRAFT_KERNELS": "0"} | variables,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        seen = json.loads(result.stdout.splitlines()[-1])
        return Start(plan.digest, result.stdout + result.stderr, seen)

    return apply_and_start


@pytest.fixture(scope="module")
def users_kits(start, tmp_path_factory) -> list[Start]:
    """Two kits of one diff each, to a file that no compiler traces."""
    diffs = (unified("vllm/users_module.py", None, f"VALUE = {n}\n") for n in (1, 2))
    return [
        start(write_files(tmp_path_factory.mktemp("kit"), {"patches/a.diff": d})) for d in diffs
    ]


def test_two_kits_do_not_share_a_compile_cache(users_kits):
    (first_env, first_config), (second_env, second_config) = (k.seen["key"] for k in users_kits)
    assert first_config == second_config
    assert first_env != second_env


def test_the_digest_is_logged_once(users_kits):
    assert [kit.log.count(kit.digest) for kit in users_kits] == [1, 1]


def test_the_kernels_variable_is_known_checked_and_in_the_cache_key(users_kits):
    kit = users_kits[0]
    assert "Unknown vLLM environment variable detected: VLLM_GRAFT" not in kit.log
    assert kit.seen["key"] != kit.seen["key_with_other_kernels"]
    assert "VLLM_GRAFT_KERNELS" in kit.seen["bad_value"]


def test_our_kit_works_without_our_package(start):
    ours = start(shipped_kit(), VLLM_ENABLE_EXPERT_PARALLEL="1")
    assert ours.seen["expert_parallel"] is True
    assert "VLLM_ENABLE_EXPERT_PARALLEL is set; expert parallelism is on" in ours.log
