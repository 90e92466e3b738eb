"""Ranks that replay stay in step with ranks that do not."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.vllm(">=0.36.0")


@pytest.mark.slow
def test_two_real_ranks_never_wait_for_each_other_in_vain(tmp_path):
    def run(rank):
        command = [sys.executable, "-m", "tests.adapters.ranks_job", str(rank), tmp_path / "store"]
        return json.loads(subprocess.check_output(command, timeout=900).splitlines()[-1])

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run, range(2))
    assert {name: (log, second["scenes"][name]) for name, log in first["scenes"].items()} == {
        "one tensor-parallel rank cannot record": ("sRsssss", "ssssss"),
        "both can again": ("ssRppp", "ssRppp"),
        "one never can again": ("s", "s"),
        "steady": ("sRppppp", "sRppppp"),
        "the other grows": ("sRppppp", "sRppppp"),
        "the other is idle": ("sRppppp", "ssssss"),
        "one data-parallel rank cannot record": ("sRppppp", "ssssss"),
    }
    for rank in (first, second):
        assert (rank["sizes"], rank["in step"]) == ([1, 4], True)


@pytest.mark.parametrize(
    ("layout", "reason"),
    [
        ({"pipeline_parallel_size": 2}, "pipeline or context"),
        ({"tensor_parallel_size": 2, "data_parallel_size": 2}, None),
    ],
)
def test_layouts(layout, reason):
    from vllm.config import ParallelConfig

    from vllm_graft.adapters import ranks
    from vllm_graft.kernels.library import Unsupported

    config = SimpleNamespace(parallel_config=ParallelConfig(**layout))
    try:
        ranks.check_runner(SimpleNamespace(vllm_config=config, batch_sharder=None))
    except Unsupported as refusal:
        assert reason and reason in str(refusal)
    else:
        assert reason is None
