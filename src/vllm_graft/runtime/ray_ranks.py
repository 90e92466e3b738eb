"""On Ray, which chooses each rank's machine: says where a worker that has no kit is."""

import re
from collections.abc import Callable
from typing import Any

from .refusal import BrokenInstallError
from .seam import Symbol

# Ray wraps a worker's error in its own, as text if the class cannot be imported.
_NO_KIT = re.compile(r"vllm-graft: worker .* runs no kit.*")

_EXECUTOR = Symbol(
    "vllm.v1.executor.ray_executor_v2:RayExecutorV2",
    wraps="_init_executor",
    uses="ray_worker_handles",
    since="0.22.1",
)


def extend_executor(_loaded: object = None) -> None:
    _EXECUTOR.wrap_on_import(_init_executor=_init_executor)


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
