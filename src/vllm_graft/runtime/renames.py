"""Where releases differ by a name: for a declared name, the others that it has had.

A key is a module, or a symbol in one, and covers all that lies below it. The declared name is tried
first, then the others in order.
"""

_LINEAR = "vllm.model_executor.kernels.linear"

OTHER_NAMES: dict[str, tuple[str, ...]] = {
    f"{_LINEAR}:CutlassFp8BlockLinearKernel": (f"{_LINEAR}:CutlassFp8BlockScaledMMKernel",),
    f"{_LINEAR}:DeepGemmFp8BlockLinearKernel": (f"{_LINEAR}:DeepGemmFp8BlockScaledMMKernel",),
    f"{_LINEAR}:FlashInferFp8DeepGemmDynamicBlockLinearKernel": (
        f"{_LINEAR}:FlashInferFp8DeepGEMMDynamicBlockScaledKernel",
    ),
    f"{_LINEAR}:TritonFp8BlockLinearKernel": (f"{_LINEAR}:TritonFp8BlockScaledMMKernel",),
    "vllm.entrypoints.launchers.launcher": ("vllm.entrypoints.launcher",),
    "vllm.v1.worker.worker_base:WorkerWrapperBase": ("vllm.worker.worker_base:WorkerWrapperBase",),
}
