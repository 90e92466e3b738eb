"""Compiles what a start of our models needs and what needs no GPU, after a release's recipe.

It adds to a cache only what is missing: each compiler names an entry by its source.
"""

import os
import site
import subprocess
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path

from vllm_graft.caches import absent_gpu, gemms, imports, triton_kernels
from vllm_graft.caches.recipe import Recipe
from vllm_graft.child import python_code
from vllm_graft.kernels.build import BuildError
from vllm_graft.runtime.caches import DEEP_GEMM, MODEL_INFO, TRITON, VARIABLE

RECIPES = Path(__file__).with_name("recipes")

# These would make entries that a server without them does not ask for.
_SETTINGS = ("TRITON_", "DG_", "DJ_", "VLLM_USE_DEEP_GEMM")


def recipe_for(release: str) -> Path:
    return RECIPES / f"{release}.json"


def bake(recipe: Path, cache: Path, changed: Collection[str] = ()) -> None:
    """For the vLLM that this interpreter imports. It writes nothing but `cache`.

    A listed kernel that does not fit is an error, unless a kit has `changed` its module.
    """
    Recipe.read(recipe)
    cache.mkdir(parents=True, exist_ok=True)
    if status := _under_stand_in("_bake", str(recipe), str(cache.absolute()), *changed):
        raise BuildError(f"baking {cache} failed with status {status}; the cause is above")


def prune(recipe: Path) -> None:
    """Takes the Triton kernels that no longer fit this vLLM out of the recipe, and names them."""
    Recipe.read(recipe)
    if status := _under_stand_in("_prune", str(recipe)):
        raise BuildError(f"pruning {recipe} failed with status {status}; the cause is above")


def _under_stand_in(function: str, *arguments: str) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(_SETTINGS) or name.endswith("_PATH")
        }
        environment |= absent_gpu.environment(Path(scratch))
        environment |= dict.fromkeys(("HOME", "XDG_CACHE_HOME", "TMPDIR"), scratch)
        environment |= {"PYTHONUSERBASE": site.getuserbase()}
        environment |= {VARIABLE: "0", "VLLM_LOGGING_LEVEL": "ERROR"}
        environment |= {"PYTHONDONTWRITEBYTECODE": "1"}
        start = python_code(sys.executable, f"import {__name__} as bake; bake.{function}()")
        return subprocess.run([*start, *arguments], env=environment).returncode


def _report(text: str) -> None:
    print(f"  {text}", flush=True)


def _prune() -> None:
    recipe = Recipe.read(path := Path(sys.argv[1]))
    absent_gpu.enter()
    triton_kernels.use_folder(Path(tempfile.gettempdir(), TRITON))
    for name, fault in triton_kernels.misfits(recipe.triton, recipe.parameters).items():
        _report(f"taken out: {name} {fault}")
        recipe.remove(name)
    recipe.write(path)


def _bake() -> None:
    path, cache, changed = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]
    recipe = Recipe.read(path)
    absent_gpu.enter()
    triton_kernels.use_folder(cache / TRITON)

    def settle(faults: Collection[str]) -> None:
        for fault in faults:
            _report(f"Triton: NOT baked: {fault}")
        if any(fault.partition(":")[0] not in changed for fault in faults):
            sys.exit(
                f"error: {path} does not fit this vLLM. On a GPU, "
                "`python -m benchmarks start --record` mends its list of Triton kernels."
            )

    misfits = triton_kernels.misfits(recipe.triton, recipe.parameters)
    settle([f"{name} {fault}" for name, fault in misfits.items()])
    _bake_gemms(cache / DEEP_GEMM, recipe)
    fitting = {name: listed for name, listed in recipe.triton.items() if name not in misfits}
    compiled, faults = triton_kernels.bake(cache / TRITON, fitting)
    _report(f"Triton: {compiled} kernels")
    settle(faults)
    _report(f"model classes: {imports.bake_model_info(cache / MODEL_INFO, recipe.models)}")
    stored, lacking = imports.bake_bytecode(cache, recipe.modules)
    _report(f"bytecode: {stored} of the {lacking} modules that had none")


def _bake_gemms(folder: Path, recipe: Recipe) -> None:
    if not recipe.gemms:
        return
    # Under the stand-in, a DeepGEMM that cannot load would pass for one that vLLM does not use.
    import vllm.third_party.deep_gemm  # noqa: F401
    from vllm.utils.deep_gemm import is_deep_gemm_supported

    if is_deep_gemm_supported():
        largest = [gemms.Gemm(**fields) for fields in recipe.gemms]
        _report(f"DeepGEMM: {gemms.bake(folder, largest)} kernels")
    else:
        _report("DeepGEMM: NOT baked: vLLM would not use it here; it needs nvcc 12.9 or later")
