"""Spreads compiles over the machine's cores."""

import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")


def in_processes(work: Callable[[_Task], _Result], tasks: Sequence[_Task]) -> list[_Result]:
    """Forks, so that what is imported stays so. MAX_JOBS caps the processes, as in vLLM's build."""
    cores = int(os.environ.get("MAX_JOBS") or len(os.sched_getaffinity(0)))
    workers = max(1, min(cores, len(tasks)))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        return list(pool.map(work, tasks))
