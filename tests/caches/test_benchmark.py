"""The first-start benchmark's log, from real Triton under the stand-in driver."""

import os
import sys

import pytest

from benchmarks.start import events
from tests.stage.checkout import ROOT, run
from vllm_graft.caches import absent_gpu, bake
from vllm_graft.caches.recipe import Recipe

KERNEL = "vllm.v1.worker.gpu.sample.gumbel:_temperature_kernel"
VARIANT = "*fp32:16 i32 *i64 *fp32:16 =1 =64 ; num_warps=2 launch_cooperative_grid=true"
COMPILE = f"""
from vllm_graft.caches import absent_gpu, triton_kernels
absent_gpu.enter()
import pathlib, sys, benchmarks.start.worker
print(triton_kernels.bake(pathlib.Path(sys.argv[1]), {{{KERNEL!r}: [{VARIANT!r}]}}))
"""


@pytest.mark.slow
@pytest.mark.vllm
def test_what_is_baked_from_a_variant_is_recorded_as_that_variant(tmp_path):
    log, recipe = tmp_path / "events.jsonl", tmp_path / "recipe.json"
    variables = absent_gpu.environment(tmp_path) | {events.VARIABLE: str(log)}
    result = run(sys.executable, "-c", COMPILE, tmp_path / "triton", cwd=ROOT, **variables)
    assert result.returncode == 0, result.stdout

    logged = events.read(log)
    assert len(events.work(logged, tmp_path)["Triton compiles"]) == 1
    outdated = {"vllm.other:kernel": ["i32 ;"], KERNEL: ["i32 ;"]}
    Recipe([], [], [], outdated, {KERNEL: "earlier"}).write(recipe)
    assert [events.record(logged, recipe) for _ in range(2)] == [1, 0]
    expected = {"vllm.other:kernel": ["i32 ;"], KERNEL: [VARIANT]}
    assert Recipe.read(recipe).triton == expected
    bake.prune(recipe)
    assert Recipe.read(recipe).triton == {KERNEL: [VARIANT]}


def test_the_phases_add_up_to_the_whole_start():
    ends = [("init_device", 110), ("triton_compile", 111), ("load_model", 115)]
    logged = [{"event": name, "time": time} for name, time in ends]
    assert list(events.phases(logged, began=100, answered=122).values()) == [10, 5, 7]
    assert list(events.phases(logged, began=100, answered=None).values()) == [10, 5]


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.vllm
def test_a_warmed_server_compiles_and_tunes_nothing(tmp_path):
    from benchmarks.start.__main__ import measure
    from scripts.harness import geometry
    from scripts.harness.tiny_model import byte_tokenizer

    model = geometry.write_config(tmp_path / "model", True, layers=4)
    byte_tokenizer(geometry.VOCABULARY).save_pretrained(model)
    flags = ["--load-format=dummy", "--language-model-only", "--max-model-len=8200"]
    flags += [
        "--max-num-seqs=7",
        "--gpu-memory-utilization=0.01",
        f"--kv-cache-memory-bytes={2**31}",
    ]
    variables = {"GRAFT_CACHES": str(tmp_path / "caches"), "VLLM_GRAFT_KERNELS": "require"}
    worker = "--worker-cls=scripts.harness.worker.RefillingWorker"
    importable = os.pathsep.join(filter(None, [os.getcwd(), os.environ.get("PYTHONPATH")]))
    warm = [sys.executable, "-m", "vllm_graft", "warm"]
    result = run(*warm, model, "--", worker, *flags, PYTHONPATH=importable, **variables)
    assert result.returncode == 0, result.stdout

    start = measure(model, flags, variables, 600, tmp_path / "start")
    assert start["seconds"], start["log"]
    assert not any(start["work"].values())
