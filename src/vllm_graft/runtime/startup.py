"""What a patched `vllm/__init__.py` runs first, in every process that imports vLLM."""

import functools
import hashlib
import logging
from collections.abc import Callable
from types import ModuleType
from typing import Any

from . import compilers, engines, front_end, ray_ranks, server, workers
from .hooks import after_import, around, watch_imports
from .identity import installed_kit
from .kernels import kernel_mode
from .reports import checked_report

logger = logging.getLogger("vllm.graft")


def start() -> None:
    """Refuse a tree that is not whole, then tie the kit's identity into vLLM."""
    installed_kit()
    watch_imports()
    compilers.show_bytecode()
    # A module that a release lacks is never imported, so each of its homes can be listed.
    for module, extend in {
        "vllm.envs": _register_variables,
        "vllm.engine.arg_utils": _extend_arg_utils,
        "vllm.model_executor.models.registry": compilers.extend_registry,
        "vllm.v1.engine.core_client": front_end.extend_core_client,
        "vllm.v1.engine.core": engines.extend_core,
        "vllm.v1.executor.ray_executor_v2": ray_ranks.extend_executor,
        "vllm.v1.worker.worker_base": workers.extend_worker_base,
        "vllm.worker.worker_base": workers.extend_worker_base,
        "vllm.v1.worker.gpu_worker": compilers.extend_gpu_worker,
        "vllm.distributed.parallel_state": workers.extend_parallel_state,
        "vllm.entrypoints.launchers.launcher": server.extend_launcher,
        "vllm.entrypoints.launcher": server.extend_launcher,
    }.items():
        after_import(module, extend)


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


def _extend_arg_utils(arg_utils: ModuleType) -> None:
    around(arg_utils.EngineArgs, "create_engine_config", _create_engine_config)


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
