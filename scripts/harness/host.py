"""What this machine can serve on, and the settings that vLLM needs there.

Run as a script, it prints the device: `hopper`, `gpu` (any other NVIDIA GPU) or `cpu`.
"""

import ctypes
import functools
import os
import subprocess
import sys

_COMPUTE_CAPABILITY_MAJOR = 75  # CUdevice_attribute in cuda.h

_PRIVATE = {
    "VLLM_NO_USAGE_STATS": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    # Together these keep the real Triton, interpreted; vLLM otherwise swaps in a placeholder.
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
}
_CPU_THREADS = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}


@functools.cache
def device() -> str:
    """Asks in a child process, because a process that has initialised CUDA cannot fork workers."""
    return subprocess.check_output([sys.executable, __file__], text=True).strip()


def configure_environment() -> None:
    """Keeps vLLM on loopback, and selects the CPU if need be. Call it before importing vLLM."""
    os.environ.update(_PRIVATE)
    if device() == "cpu":
        os.environ.update(_CPU_THREADS | dict(os.environ) | _CPU)


def _ask_driver() -> str:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "cpu"
    first, major = ctypes.c_int(), ctypes.c_int()
    if (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(first), 0)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), _COMPUTE_CAPABILITY_MAJOR, first)
    ):
        return "cpu"
    return "hopper" if major.value == 9 else "gpu"


if __name__ == "__main__":
    print(_ask_driver())
