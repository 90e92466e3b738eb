"""What a patched `vllm/__init__.py` runs first, in every process that imports vLLM."""

import functools
import hashlib
import logging
from collections.abc import Callable
from types import ModuleType
from typing import Any

from . import compilers, engines, front_end, ray_ranks, server, workers
from .hooks import after_import, watch_imports
from .identity import installed_kit
from .kernels import kernel_mode
from .reports import checked_report
from .seam import Symbol

_ENVS = Symbol("vllm.envs", uses="environment_variables")
_ENGINE_ARGS = Symbol("vllm.engine.arg_utils:EngineArgs", wraps="create_engine_config")

logger = logging.getLogger("vllm.graft")


def start() -> None:
    """Refuse a tree that is not whole, then tie the kit's identity into vLLM."""
    installed_kit()
    watch_imports()
    compilers.show_bytecode()
    after_import(_ENVS.name, _register_variables)
    _ENGINE_ARGS.wrap_on_import(create_engine_config=_create_engine_config)
    compilers.extend_registry()
    compilers.extend_gpu_worker()
    front_end.extend_core_client()
    engines.extend_core()
    ray_ranks.extend_executor()
    workers.extend_worker_base()
    workers.extend_parallel_state()
    server.extend_launcher()


def _register_variables(envs: ModuleType) -> None:
    # vLLM hashes the value of every registered variable into its compile cache key. The digest is
    # registered for that alone: its getter ignores the environment.
    envs.environment_variables["VLLM_GRAFT_DIGEST"] = lambda: installed_kit().digest
    envs.environment_variables["VLLM_GRAFT_KERNELS"] = kernel_mode
    # 0.10.1.1 hashes a fixed list of variables instead.
    if stock_hash := vars(envs).get("compute_hash"):

        def compute_hash() -> str:
            factors = f"{stock_hash()} {installed_kit().digest} {kernel_mode()}"
            return hashlib.sha256(factors.encode()).hexdigest()

        vars(envs)["compute_hash"] = compute_hash


def _create_engine_config(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # These fail here, before any worker starts.
    kernel_mode()
    checked_report(front_end.FRONT_END)
    try:
        return stock(*args, **kwargs)
    finally:
        # At import, the line would land in the output of `vllm --version` and of every helper
        # process, and ahead of the user's logging options.
        _announce()


@functools.cache
def _announce() -> None:
    kit = installed_kit()
    logger.info(
        "vllm-graft kit %s on vLLM %s (changes: %d)", kit.digest, kit.release, len(kit.changes)
    )
