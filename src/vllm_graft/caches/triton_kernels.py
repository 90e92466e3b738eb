"""Compiles listed variants of vLLM's Triton kernels, with the Triton that is installed."""

import gc
import importlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vllm_graft.caches.absent_gpu import CAPABILITY
from vllm_graft.caches.processes import in_processes
from vllm_graft.caches.variants import call_for

_kernels: dict[str, Any] = {}


def bake(folder: Path, variants: Mapping[str, Sequence[str]]) -> tuple[int, list[str]]:
    """`variants` goes by `module:kernel`. Returns how many compiled, and why the others did not.

    A user's kit may change a kernel so that the list no longer fits it, and that is no error.
    """
    import triton

    os.environ |= {"TRITON_CACHE_DIR": str(folder), "TRITON_STORE_BINARY_ONLY": "1"}
    triton.runtime.driver.set_active(hopper_driver())
    for name in variants:
        importlib.import_module(name.partition(":")[0])
    # Many sit in wrappers of vLLM's own, out of reach by name.
    for found in gc.get_objects():
        if issubclass(type(found), triton.JITFunction):
            _kernels[f"{found.fn.__module__}:{found.fn.__qualname__}"] = found
    triton.runtime.cache.triton_key()  # Hashes all of Triton: once, not in each process.
    tasks = [(name, variant) for name in variants for variant in variants[name]]
    faults = [fault for fault in in_processes(_compile, tasks) if fault]
    for unread in folder.glob("*/*.source"):
        unread.write_bytes(b"")  # Triton asks only that it is there.
    return len(tasks) - len(faults), list(dict.fromkeys(faults))


def hopper_driver() -> Any:
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.driver import CudaDriver

    driver = CudaDriver()
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda device: 0
    driver.get_current_target = lambda: GPUTarget("cuda", 10 * CAPABILITY[0] + CAPABILITY[1], 32)
    return driver


def _compile(task: tuple[str, str]) -> str | None:
    import triton

    name, variant = task
    arguments, options = call_for(variant)
    if name not in _kernels or len(arguments) != len(_kernels[name].params):
        return f"{name} is gone, or takes other arguments"
    # By name, as an option may be one of the kernel's arguments too.
    options |= zip(_kernels[name].arg_names, arguments, strict=True)
    try:
        kernel = _kernels[name].run(grid=None, warmup=True, **options)
    except triton.CompilationError as error:
        return f"{name} does not compile with the listed arguments: {error.error_message}"
    # Older Tritons build a launcher in C for each signature.
    triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
    return None
