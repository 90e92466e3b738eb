"""Keeps ranks in step with each other, whichever of them replay.

A tape launches the same collectives as stock code does, so a rank that plays one can meet a rank
that does not. What is left to keep is the work of the hosts.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Any

import torch

from vllm_graft.adapters.graft import Symbol
from vllm_graft.kernels.library import require

_RUNNER_MODULE = Symbol("vllm.v1.worker.gpu.model_runner", wraps="dispatch_cg_and_sync_dp")
_TENSOR_GROUP = Symbol("vllm.distributed.parallel_state:get_tp_group")
_READS = (
    Symbol("vllm.v1.worker.gpu.model_runner:GPUModelRunner", uses="batch_sharder"),
    Symbol("vllm.v1.worker.gpu.dp_utils:DPSyncState"),
    Symbol("vllm.distributed.parallel_state:GroupCoordinator", uses="cpu_group"),
    Symbol(
        "vllm.config.parallel:ParallelConfig",
        uses="data_parallel_size decode_context_parallel_size tensor_parallel_size world_size",
    ),
)


class Outcome(enum.IntEnum):
    """Of a recording."""

    RECORDED = 0
    FAILED = 1
    BROKEN = 2  # No later one can succeed.


def check_runner(runner: Any) -> None:
    parallel = runner.vllm_config.parallel_config
    if parallel.world_size == parallel.data_parallel_size == 1:
        return
    require(
        parallel.world_size == parallel.tensor_parallel_size
        and parallel.decode_context_parallel_size == 1,
        "there is pipeline or context parallelism",
    )
    require(runner.batch_sharder is None, "ranks share out the sampling")


class Ranks:
    """Data-parallel ranks agree on each step's graph, in an exchange that each must join once."""

    def __init__(self, tensor_parallel: int = 1, data_parallel: int = 1) -> None:
        self._tensor_parallel = tensor_parallel
        self._exchange: Callable[[], Any] | None = None  # As stock code last made it.
        self._agreed: Any = None
        self._is_ahead = False  # Whether this step's exchange has been made for stock code.
        if data_parallel > 1:
            _RUNNER_MODULE.wrap(dispatch_cg_and_sync_dp=self._agree)

    def end_step(self) -> None:
        self._is_ahead = False

    def agree_as_before(self) -> bool:
        """Joins the exchange for a step that is, on this rank, like the one before it."""
        if self._exchange is None:
            return True
        before, self._agreed, self._is_ahead = self._agreed, self._exchange(), True
        return _plain(before) == _plain(self._agreed)

    def worst(self, outcome: Outcome) -> Outcome:
        """Tensor-parallel ranks record in the same steps, as NCCL may wait for all that capture."""
        if self._tensor_parallel == 1:
            return outcome
        shared = torch.tensor([outcome], dtype=torch.int32, device="cpu")
        group = _TENSOR_GROUP().cpu_group
        torch.distributed.all_reduce(shared, torch.distributed.ReduceOp.MAX, group)
        return Outcome(shared.item())

    def _agree(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._is_ahead:
            self._exchange = functools.partial(stock, *args, **kwargs)
            self._agreed = self._exchange()
        return self._agreed


def _plain(agreed: tuple[Any, Any]) -> list[Any]:
    graph, shared = agreed
    values = [getattr(shared, field.name) for field in dataclasses.fields(shared)] if shared else []
    return [graph, *(value.tolist() if torch.is_tensor(value) else value for value in values)]
