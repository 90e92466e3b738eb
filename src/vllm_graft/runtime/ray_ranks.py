"""On Ray, which chooses each rank's machine: says where a worker that has no kit is."""

import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .hooks import around
from .refusal import BrokenInstallError

# Ray wraps a worker's error in its own, as text if the class cannot be imported.
_NO_KIT = re.compile(r"vllm-graft: worker .* runs no kit.*")


def extend_executor(module: ModuleType) -> None:
    around(module.RayExecutorV2, "_init_executor", _init_executor)


def _init_executor(stock: Callable[..., None], executor: Any) -> None:
    try:
        stock(executor)
    except Exception as error:
        if refusal := _NO_KIT.search(str(error)):
            raise BrokenInstallError(f"{refusal[0]} Ray placed {_placement(executor)}.") from error
        raise


def _placement(executor: Any) -> str:
    import ray

    places = []
    for node in ray.nodes():
        ranks = [str(h.rank) for h in executor.ray_worker_handles if h.node_id == node["NodeID"]]
        if ranks:
            machine = f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})"
            places.append(f"rank {', '.join(ranks)} on {machine}")
    return "; ".join(sorted(places))
