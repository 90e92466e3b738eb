"""Run under the stand-in driver: asks the real compilers for kernels, as a starting worker does.

Its argument holds a start's variables for each case. It prints what each start found.
"""

import contextlib
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

from vllm_graft.caches import absent_gpu, gemms, triton_kernels
from vllm_graft.caches.processes import in_processes


def start(variables):
    import torch
    import triton
    from vllm.model_executor.models.registry import ModelRegistry
    from vllm.v1.worker import gpu_worker
    from vllm.v1.worker.gpu.sample.gumbel import apply_temperature

    os.environ |= variables
    torch.cuda.is_initialized = lambda: True
    torch.cuda.get_device_name = lambda: variables["GPU"]
    card = SimpleNamespace(multi_processor_count=int(variables.get("SMS", 132)))
    torch.cuda.get_device_properties = lambda device: card
    with contextlib.suppress(TypeError):  # Stock's function misses its arguments, after our hook.
        gpu_worker.init_worker_distributed_environment()

    hits = []
    triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
    triton.JITFunction.__getitem__ = lambda kernel, grid: (
        lambda *args, **options: kernel.run(*args, grid=grid, warmup=True, **options)
    )
    apply_temperature(torch.empty(2, 248_320), torch.zeros(2, dtype=torch.int64), torch.ones(2))

    model = ModelRegistry.models["Qwen3_5MoeForConditionalGeneration"]
    info = model._load_modelinfo_from_cache(model._get_module_hash())

    own, *shipped = os.environ.get("DG_JIT_CACHE_DIR", "").split(":")
    if shipped:
        gemms.multiply(gemms.Gemm(9, 9216, 2048))
    deep_gemm = {"own": own, "shipped": len(shipped), "compiled": bool(own) and Path(own).exists()}
    return {"triton_hits": hits, "is_hybrid": info and info.is_hybrid, "deep_gemm": deep_gemm}


if __name__ == "__main__":
    absent_gpu.enter()
    import triton
    import vllm.third_party.deep_gemm
    import vllm.v1.worker.gpu_worker  # noqa: F401

    triton.runtime.driver.set_active(triton_kernels.hopper_driver())
    cases = json.loads(sys.argv[1])
    print(json.dumps({name: in_processes(start, [case])[0] for name, case in cases.items()}))
