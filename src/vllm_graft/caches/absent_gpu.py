"""A process in which vLLM takes the machine for a Hopper, with a GPU or without."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from vllm_graft.kernels.build import BuildError, find_nvcc

CAPABILITY = (9, 0)
MULTIPROCESSORS = 132
_NAME = "NVIDIA H100"

# vLLM imports these wherever they are installed. They call into the driver, or look for network
# cards, as they load, and nothing that is baked comes from them.
KEPT_OUT = ("deep_ep", "mooncake", "moonep", "mori", "nixl", "nixl_ep", "pplx_kernels", "lmcache")


def environment(scratch: Path) -> dict[str, str]:
    """Builds the stand-in driver in `scratch`. A process that is given these must call `enter`."""
    nvcc, driver = find_nvcc(), scratch / "libcuda.so.1"
    source = Path(__file__).with_suffix(".cu")
    flags = ["-x=c++", "-shared", "-cudart=none", "--no-device-link", "-Xcompiler=-fPIC"]
    flags += [f"-DMULTIPROCESSORS={MULTIPROCESSORS}"]
    flags += [f"-Xlinker=-soname={driver.name}", f"-L{nvcc.parent.parent / 'lib'}"]
    result = subprocess.run([nvcc, *flags, source, f"-o={driver}"], capture_output=True, text=True)
    if result.returncode:
        raise BuildError(f"{nvcc} failed:\n{result.stdout}{result.stderr}")
    return {
        "LD_PRELOAD": str(driver),
        "TRITON_LIBCUDA_PATH": str(scratch),
        "CUDA_HOME": str(nvcc.parent.parent),
        "CUDA_VISIBLE_DEVICES": "",
        "VLLM_TARGET_DEVICE": "cuda",
        "TRITON_INTERPRET": "0",
        # Without these DeepGEMM would set up cuBLASLt, which its FP8 kernels do not use.
        "DG_USE_PYTORCH_CUBLASLT_HANDLE": "1",
        "DG_USE_TEMP_CUBLASLT_WORKSPACE": "1",
    }


def enter() -> None:
    del os.environ["LD_PRELOAD"]
    sys.setdlopenflags(os.RTLD_LAZY)  # The stand-in lacks most of the driver's functions.
    sys.modules.update(dict.fromkeys(KEPT_OUT))  # type: ignore[arg-type]
    import vllm.platforms

    vllm.platforms.resolve_current_platform_cls_qualname = _hopper_platform
    if vllm.platforms._current_platform is not None:
        raise RuntimeError("importing vLLM chose its platform, before a Hopper could be put there")


def _hopper_platform() -> str:
    import torch

    def constant(value: Any) -> Any:
        return lambda device=None: value

    torch.cuda.get_device_capability = constant(CAPABILITY)
    torch.cuda.get_device_name = constant(_NAME)
    return "vllm.platforms.cuda.NonNvmlCudaPlatform"
