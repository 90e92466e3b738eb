"""What a patched `vllm/__init__.py` runs first, in every process that imports vLLM."""

import functools
import hashlib
import logging
from types import ModuleType
from typing import Any

from .hooks import after_import
from .identity import installed_kit
from .kernels import kernel_mode

logger = logging.getLogger("vllm.graft")


def start() -> None:
    """Refuse a tree that is not whole, then tie the kit's identity into vLLM."""
    installed_kit()
    after_import("vllm.envs", _register_variables)
    after_import("vllm.engine.arg_utils", _announce_with_engine_config)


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


def _announce_with_engine_config(arg_utils: ModuleType) -> None:
    # At import, the line would land in the output of `vllm --version` and of every helper process,
    # and ahead of the user's logging options.
    create_engine_config = arg_utils.EngineArgs.create_engine_config

    @functools.wraps(create_engine_config)
    def create_and_announce(*args: Any, **kwargs: Any) -> Any:
        kernel_mode()  # A bad value fails here, before any worker starts.
        try:
            return create_engine_config(*args, **kwargs)
        finally:
            _announce()

    arg_utils.EngineArgs.create_engine_config = create_and_announce


@functools.cache
def _announce() -> None:
    kit = installed_kit()
    logger.info(
        "vllm-graft kit %s on vLLM %s (changes: %d)", kit.digest, kit.release, len(kit.changes)
    )
