"""Where releases differ by a name: for a declared name, the others that it has had.

A key is a module, or a symbol in one, and covers all that lies below it. The declared name is tried
first, then the others in order.
"""

OTHER_NAMES: dict[str, tuple[str, ...]] = {
    "vllm.entrypoints.launchers.launcher": ("vllm.entrypoints.launcher",),
    "vllm.v1.worker.worker_base:WorkerWrapperBase": ("vllm.worker.worker_base:WorkerWrapperBase",),
}
