"""What is baked without a GPU is what real Triton, DeepGEMM and vLLM then look for."""

import itertools
import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.conftest import RELEASE
from tests.install.sites import fingerprint
from tests.kit.builders import write_files
from tests.stage.checkout import DEFAULT_RELEASE, ROOT, run
from vllm_graft.caches import absent_gpu, bake, variants
from vllm_graft.caches.recipe import Recipe
from vllm_graft.runtime.caches import MANIFEST, Gpu, Manifest
from vllm_graft.stage.targets import find_target, images

RECIPE = json.loads(bake.recipe_for(RELEASE or DEFAULT_RELEASE).read_text())
TEMPERATURE = "vllm.v1.worker.gpu.sample.gumbel:_temperature_kernel"
GONE = "vllm.engine.arg_utils:_no_such_kernel"  # The kit changes this module.
H100 = "NVIDIA H100 80GB HBM3"


def stage(folder, *options, target="h100", release=RELEASE, **variables):
    command = ["-m", "vllm_graft.stage.caches", f"--target={target}", f"--release={release}"]
    return run(sys.executable, *command, *options, GRAFT_CACHES=str(folder), **variables)


@pytest.fixture(scope="module")
def baked(tmp_path_factory):
    """A small part of the real recipe, baked and then moved."""
    folder = tmp_path_factory.mktemp("bake")
    recipe = RECIPE | {
        "gemms": [{"outputs": 9216, "inputs": 2048, "tokens": 16}],
        "triton": {TEMPERATURE: RECIPE["triton"][TEMPERATURE], GONE: ["i32 ;"]},
    }
    (folder / "recipe.json").write_text(json.dumps(recipe))
    # As in the official image, where DeepEP needs more of a driver than the stand-in has.
    extras = {f"{name}/__init__.py": "import os; os.abort()" for name in ("deep_ep", "nixl_ep")}
    path = str(write_files(folder / "extras", extras))
    result = stage(folder / "made", f"--recipe={folder}/recipe.json", PYTHONPATH=path)
    assert result.returncode == 0, result.stdout
    return SimpleNamespace(folder=(folder / "made").rename(folder / "moved"), log=result.stdout)


@pytest.fixture(scope="module")
def starts(baked, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("starts")
    (cache,) = baked.folder.iterdir()
    fields = json.loads((cache / MANIFEST).read_text())
    ours = Manifest(fields["kit"], fields["release"], Gpu("9.0", H100))
    cases = {name: {"GRAFT_CACHES": str(baked.folder)} for name in ("fitting", "own folders")}
    for name, made in {
        "other kit": replace(ours, kit="sha256:0"),
        "other release": replace(ours, release="0.1"),
        "other GPU": replace(ours, gpu=Gpu("9.0", "NVIDIA H200")),
    }.items():
        made.seal(shutil.copytree(cache, scratch / name / "caches/copy"))
        cases[name] = {"GRAFT_CACHES": str(scratch / name / "caches")}
    cases["H100 PCIe"] = cases["fitting"] | {"SMS": "114"}
    for name, case in cases.items():
        home = scratch / name
        case |= {"GPU": H100, "VLLM_CACHE_ROOT": str(home), "TRITON_CACHE_DIR": f"{home}/triton"}
    cases["own folders"] |= {
        "DG_JIT_CACHE_DIR": f"{scratch}/mine",
        "TRITON_CACHE_MANAGER": "triton.runtime.cache:FileCacheManager",
    }

    before = fingerprint(baked.folder)
    script = Path(__file__).with_name("hopper_start.py")
    variables = absent_gpu.environment(scratch) | {"TRITON_CACHE_DIR": str(scratch / "triton")}
    result = run(sys.executable, script, json.dumps(cases), **variables)
    assert result.returncode == 0, result.stdout
    assert fingerprint(baked.folder) == before
    found = json.loads(result.stdout.splitlines()[-1])
    return SimpleNamespace(found=found, log=result.stdout, scratch=scratch)


@pytest.mark.vllm
def test_a_start_compiles_and_inspects_nothing_that_was_baked(starts):
    own = f"{starts.scratch}/fitting/deep_gemm"
    assert starts.found["fitting"] == {
        "triton_hits": [True],
        "is_hybrid": True,
        "deep_gemm": {"own": own, "shipped": 1, "compiled": False},
    }


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("other kit", "the kit sha256:0"),
        ("other release", "vLLM 0.1"),
        ("other GPU", "NVIDIA H200"),
    ],
)
def test_a_cache_made_for_something_else_is_not_used(starts, case, reason):
    found = starts.found[case]
    assert (found["triton_hits"], found["is_hybrid"]) == ([False], None)
    assert found["deep_gemm"]["shipped"] == 0
    assert f"{case}/caches/copy is not used: it was made for {reason}" in starts.log


@pytest.mark.vllm
def test_a_smaller_hopper_is_told_that_deepgemm_will_compile(starts):
    reasons = re.findall("do not serve this GPU: (.*?)\\.", starts.log)
    assert reasons == ["they are for 132 multiprocessors, and this GPU has 114"]
    assert starts.found["H100 PCIe"]["triton_hits"] == [True]


@pytest.mark.vllm
def test_the_operators_folder_and_cache_manager_stay(starts):
    found = starts.found["own folders"]
    assert found["deep_gemm"] == {"own": f"{starts.scratch}/mine", "shipped": 1, "compiled": False}
    assert found["triton_hits"] == [False]


@pytest.mark.vllm
def test_a_kernel_that_a_kit_has_removed_is_named(baked):
    assert f"NOT baked: {GONE} is gone" in baked.log


@pytest.mark.vllm
def test_entries_that_do_not_fit_fail_the_bake_and_the_shipped_ones_fit(tmp_path):
    recipe, path = Recipe(**RECIPE), tmp_path / "recipe.json"
    recipe.parameters = recipe.parameters | {TEMPERATURE: "a b c d e f"}
    recipe.triton = recipe.triton | {"vllm.no_such_module:kernel": ["i32 ;"]}
    recipe.write(path)
    result = stage(tmp_path / "caches", f"--recipe={path}")
    assert result.returncode == 1
    assert re.findall(r"NOT baked: (\S+) (is gone|takes other)", result.stdout) == [
        ("vllm.no_such_module:kernel", "is gone"),
        (TEMPERATURE, "takes other"),
    ]
    assert not list(tmp_path.rglob(MANIFEST))


def test_every_image_that_bakes_has_a_recipe_with_each_kernels_parameters():
    for name, release in images():
        if (target := find_target(name, release)).kernels and target.bakes:
            recipe = Recipe.read(bake.recipe_for(release))
            assert recipe.parameters.keys() == recipe.triton.keys()


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("release", "status", "message"),
    [("9.9", 1, "no recipe to bake for vLLM 9.9"), ("0.22.1", 0, "nothing to bake")],
)
def test_a_missing_recipe_fails_unless_the_target_says_so(tmp_path, release, status, message):
    result = stage(tmp_path, "--unsealed", release=release)
    assert (result.returncode, message in result.stdout) == (status, True), result.stdout


@pytest.mark.vllm
@pytest.mark.parametrize("text", ["", "[]", '{"triton": {}}'])
def test_a_file_that_is_no_recipe_is_named(tmp_path, text):
    write_files(tmp_path, {"mine.json": text})
    result = stage(tmp_path / "caches", f"--recipe={tmp_path}/mine.json")
    assert (result.returncode, "mine.json is not a recipe" in result.stdout) == (1, True)


@pytest.mark.vllm
def test_tritons_libraries_ask_for_the_real_driver(baked):
    (library,) = baked.folder.glob("*/triton/*/cuda_utils.*.so")
    dynamic = subprocess.check_output(["readelf", "--dynamic", library], text=True)
    assert "Shared library: [libcuda.so.1]" in dynamic
    assert "PATH)" not in dynamic


@pytest.mark.vllm
def test_a_target_without_kernels_bakes_nothing(tmp_path):
    result = stage(tmp_path, target="cpu")
    assert (result.returncode, list(tmp_path.iterdir())) == (0, []), result.stdout


@pytest.mark.vllm
def test_triton_reads_each_variant_back_as_it_is_written():
    from triton._C.libtriton import native_specialize_impl
    from triton.backends.nvidia.compiler import CUDABackend

    for variant in itertools.chain(*RECIPE["triton"].values()):
        arguments, _ = variants.call_for(variant)
        for word, argument in zip(variant.split(), arguments, strict=False):
            if not word.startswith("=") and not word.endswith(":1"):
                kind, mark = native_specialize_impl(CUDABackend, argument, False, True, True)
                assert kind + (":16" if mark else "") == word


def test_the_images_first_layer_holds_all_that_baking_imports_and_nothing_of_the_kit(tmp_path):
    before, _, _ = (ROOT / "Dockerfile").read_text().partition("stage.caches --unsealed")
    for sources, target in re.findall(r"^COPY (.+) /opt/vllm-graft/(\S+)$", before, re.MULTILINE):
        for source in (found for pattern in sources.split() for found in ROOT.glob(pattern)):
            assert source.is_relative_to(ROOT / "src")
            if source.is_dir():
                shutil.copytree(source, tmp_path / target)
            else:
                (tmp_path / target).mkdir(parents=True, exist_ok=True)
                shutil.copy(source, tmp_path / target)
    command = [sys.executable, "-S", "-m", "vllm_graft.stage.caches", "--help"]
    result = run(*command, cwd=tmp_path / "src", PYTHONPATH="")
    assert result.returncode == 0, result.stdout


@pytest.mark.slow
@pytest.mark.vllm
def test_every_triton_kernel_of_the_recipe_compiles(tmp_path):
    (tmp_path / "recipe.json").write_text(json.dumps(RECIPE | {"gemms": []}))
    result = stage(tmp_path / "caches", f"--recipe={tmp_path}/recipe.json")
    assert result.returncode == 0, result.stdout
    assert f"Triton: {sum(map(len, RECIPE['triton'].values()))} kernels" in result.stdout
