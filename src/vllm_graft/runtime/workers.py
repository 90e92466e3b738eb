"""In a worker: checks itself, then compares kits with its peers before any weights load."""

import functools
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .kernels import settled_outcomes
from .reports import Report, checked_report, engine_of, place, require_same_kit
from .seam import Symbol

_PEER_GRACE_SECONDS = 10

_WRAPPER = Symbol(
    "vllm.v1.worker.worker_base:WorkerWrapperBase", wraps="init_worker", uses="rpc_rank"
)
_GROUPS = Symbol("vllm.distributed.parallel_state", wraps="init_world_group")


@dataclass
class _Worker:
    place: Report
    workers_in_engine: int


_this: _Worker | None = None


def extend_worker_base(_loaded: object = None) -> None:
    _WRAPPER.wrap_on_import(init_worker=_init_worker)


def extend_parallel_state(_loaded: object = None) -> None:
    _GROUPS.wrap_on_import(init_world_group=_init_world_group)


def _init_worker(stock: Callable[..., Any], wrapper: Any, all_kwargs: list[Any]) -> Any:
    global _this
    arguments = all_kwargs[wrapper.rpc_rank]
    config = arguments["vllm_config"]
    own_place = place("worker", engine_of(config), arguments.get("rank", wrapper.rpc_rank))
    checked_report(own_place)
    wrapper.graft_report = functools.partial(_report, own_place)
    wrapper.graft_outcomes = settled_outcomes
    _this = _Worker(own_place, config.parallel_config.world_size)
    return stock(wrapper, all_kwargs)


def _report(own_place: Report) -> Report:
    """Asked once the model is loaded and warm, so plugins and lazy imports have had their turn."""
    return checked_report(own_place) | {"kernels": settled_outcomes()}


def _init_world_group(stock: Callable[..., Any], ranks: list[int], *args: Any, **kw: Any) -> Any:
    """Peers meet in torch's store, not in a collective, which one without a kit would not join.

    Building the group takes every rank, so after it each one that has a kit has left its report.
    """
    if _this is None or len(ranks) == 1:
        return stock(ranks, *args, **kw)
    import torch.distributed

    store = torch.distributed.distributed_c10d._get_default_store()
    own, own_rank = checked_report(_this.place), torch.distributed.get_rank()
    store.set(_key(own_rank), json.dumps(own))
    group = stock(ranks, *args, **kw)

    deadline = time.monotonic() + _PEER_GRACE_SECONDS  # Gloo can be told to connect lazily.
    while not store.check([_key(rank) for rank in ranks]) and time.monotonic() < deadline:
        time.sleep(0.1)
    peers = []
    first_engine = own["engine"] - own_rank // _this.workers_in_engine
    for rank in ranks:
        if store.check([_key(rank)]):
            peers.append(json.loads(store.get(_key(rank))))
        else:
            engine, rank_in_engine = divmod(rank, _this.workers_in_engine)
            peers.append(place("worker", first_engine + engine, rank_in_engine))
    require_same_kit(own, peers)
    return group


def _key(rank: int) -> str:
    return f"vllm-graft/{rank}"
