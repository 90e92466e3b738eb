"""Keeps a request from taking keys out of the prefix cache in the step that writes them.

Stock allows that, because it writes the cache in one launch and attends in the next. Our attention
kernel does both in one, so a request would read rows that another has yet to write.
"""

from collections.abc import Callable, Sequence
from typing import Any

from vllm_graft.adapters.graft import Symbol

_COORDINATOR = Symbol(
    "vllm.v1.core.kv_cache_coordinator:KVCacheCoordinator",
    wraps="has_unmaterialized_hit",
    uses="single_type_managers",
    since="0.36.0",
)
_STATES = Symbol("vllm.v1.core.single_type_kv_cache_manager:MambaManager", since="0.36.0")
_READS = (
    Symbol(
        "vllm.v1.core.single_type_kv_cache_manager:SingleTypeKVCacheManager",
        uses="block_pool",
        since="0.36.0",
    ),
    Symbol("vllm.v1.core.block_pool:BlockPool", uses="is_block_unmaterialized", since="0.36.0"),
)


def extend(stock: dict[str, Any]) -> None:
    _COORDINATOR.wrap(has_unmaterialized_hit=_must_wait)


def _must_wait(
    stock: Callable[..., bool], coordinator: Any, hits: Sequence[Any], *args: Any, **kwargs: Any
) -> bool:
    """Only a model with recurrent states can have our kernel."""
    managers = coordinator.single_type_managers
    if stock(coordinator, hits, *args, **kwargs):
        return True
    return any(map(_STATES.is_type_of, managers)) and any(
        any(map(manager.block_pool.is_block_unmaterialized, blocks))
        for manager, blocks in zip(managers, hits, strict=False)
    )
