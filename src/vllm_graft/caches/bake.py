"""Compiles what a start of our models needs and what needs no GPU, after a release's recipe.

It adds to a cache only what is missing: each compiler names an entry by its source.
"""

import json
import os
import site
import subprocess
import sys
import tempfile
from pathlib import Path

from vllm_graft.caches import absent_gpu, gemms, imports, triton_kernels
from vllm_graft.child import python_code
from vllm_graft.kernels.build import BuildError
from vllm_graft.runtime.caches import DEEP_GEMM, MODEL_INFO, TRITON, VARIABLE

RECIPES = Path(__file__).with_name("recipes")

# These would make entries that a server without them does not ask for.
_SETTINGS = ("TRITON_", "DG_", "DJ_")


def recipe_for(release: str) -> Path:
    return RECIPES / f"{release}.json"


def bake(recipe: Path, cache: Path) -> None:
    """For the vLLM that this interpreter imports. It writes nothing but `cache`."""
    cache.mkdir(parents=True, exist_ok=True)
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
        start = python_code(sys.executable, "from vllm_graft.caches.bake import _main; _main()")
        command = [*start, str(recipe), str(cache.absolute())]
        if status := subprocess.run(command, env=environment).returncode:
            raise BuildError(f"baking {cache} failed with status {status}; the cause is above")


def _main() -> None:
    recipe, cache = json.loads(Path(sys.argv[1]).read_bytes()), Path(sys.argv[2])
    absent_gpu.enter()
    from vllm.utils.deep_gemm import is_deep_gemm_supported

    def report(text: str) -> None:
        print(f"  {text}", flush=True)

    if is_deep_gemm_supported():
        largest = [gemms.Gemm(**fields) for fields in recipe["gemms"]]
        report(f"DeepGEMM: {gemms.bake(cache / DEEP_GEMM, largest)} kernels")
    else:
        report("DeepGEMM: NOT baked: vLLM would not use it here; it needs nvcc 12.9 or later")
    compiled, faults = triton_kernels.bake(cache / TRITON, recipe["triton"])
    report(f"Triton: {compiled} kernels")
    for fault in faults:
        report(f"Triton: NOT baked: {fault}")
    report(f"model classes: {imports.bake_model_info(cache / MODEL_INFO, recipe['models'])}")
    stored, lacking = imports.bake_bytecode(cache, recipe["modules"])
    report(f"bytecode: {stored} of the {lacking} modules that had none")
