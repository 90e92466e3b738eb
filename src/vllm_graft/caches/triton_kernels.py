"""Compiles listed variants of vLLM's Triton kernels, with the Triton that is installed."""

import gc
import importlib
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from vllm_graft.caches.absent_gpu import CAPABILITY
from vllm_graft.caches.processes import in_processes
from vllm_graft.caches.variants import call_for

_kernels: dict[str, Any] = {}


def name_of(kernel: Any) -> str:
    return f"{kernel.fn.__module__}:{kernel.fn.__qualname__}"


def parameters_of(kernel: Any) -> str:
    return " ".join(kernel.arg_names)


def misfits(variants: Mapping[str, Sequence[str]], parameters: Mapping[str, str]) -> dict[str, str]:
    """Why each listed kernel does not fit this vLLM, as far as that shows without compiling."""
    _find(variants)
    faults = {name: _misfit(name, variants[name], parameters.get(name)) for name in variants}
    return {name: fault for name, fault in faults.items() if fault}


def _misfit(name: str, variants: Sequence[str], parameters: str | None) -> str | None:
    if name not in _kernels:
        return "is gone"
    now = parameters_of(_kernels[name])
    counts = {len(call_for(variant)[0]) for variant in variants}
    if parameters not in (None, now) or counts - {len(now.split())}:
        return f"takes other arguments: {now}"
    return None


def _find(names: Iterable[str]) -> None:
    import triton

    for module in dict.fromkeys(name.partition(":")[0] for name in names):
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise
    # Many sit in wrappers of vLLM's own, out of reach by name.
    for found in gc.get_objects():
        if issubclass(type(found), triton.JITFunction):
            _kernels[name_of(found)] = found


def use_folder(folder: Path) -> None:
    """Call it before vLLM's kernels are imported: some of their modules ask for Triton's driver."""
    import triton

    os.environ |= {"TRITON_CACHE_DIR": str(folder), "TRITON_STORE_BINARY_ONLY": "1"}
    triton.runtime.driver.set_active(hopper_driver())


def bake(folder: Path, variants: Mapping[str, Sequence[str]]) -> tuple[int, list[str]]:
    """`variants` goes by `module:kernel`. Returns how many compiled, and why the others did not."""
    import triton

    use_folder(folder)
    _find(variants)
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
    if fault := _misfit(name, [variant], None):
        return f"{name} {fault}"
    arguments, options = call_for(variant)
    # By name, as an option may be one of the kernel's arguments too.
    options |= zip(_kernels[name].arg_names, arguments, strict=True)
    try:
        kernel = _kernels[name].run(grid=None, warmup=True, **options)
    except triton.CompilationError as error:
        return f"{name} does not compile with the listed arguments: {error.error_message}"
    # Older Tritons build a launcher in C for each signature.
    triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
    return None
