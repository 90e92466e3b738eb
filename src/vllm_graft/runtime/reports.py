"""What a process says of itself, as plain data for vLLM's channels, and how others judge that."""

import os
import socket
from collections.abc import Iterable
from typing import Any

from .checks import check_process
from .identity import installed_kit
from .kernels import report_lost_hooks
from .refusal import refuse
from .seam import Symbol
from .sources import name_differences

Report = dict[str, Any]
"""`role`, `engine`, `rank`; if known, `host`, `pid`, `digest`, `neighbours`, `files`, `kernels`"""

_PARALLEL = Symbol("vllm.config.parallel:ParallelConfig", uses="data_parallel_rank world_size")


def place(role: str, engine: int | None = None, rank: int | None = None) -> Report:
    """`engine` is the data-parallel rank, and `rank` a worker's within its engine."""
    return {"role": role, "engine": engine, "rank": rank}


def title(report: Report) -> str:
    if report["role"] == "front end":
        return "the front end"
    engine = "" if report["engine"] is None else f"engine {report['engine']}"
    if report["role"] == "engine":
        return engine
    return f"worker rank {report['rank']}" + (engine and f" of {engine}")


def engine_of(config: Any) -> int:
    # A dense model's engines each see themselves as rank 0, and keep their number as the index.
    parallel = config.parallel_config
    return int(getattr(parallel, "data_parallel_index", parallel.data_parallel_rank))


def checked_report(own_place: Report) -> Report:
    check_process(title(own_place))
    kit = installed_kit()
    process = {"host": socket.gethostname(), "pid": os.getpid(), "kernels": report_lost_hooks()}
    identity = {"digest": kit.digest, "neighbours": kit.neighbours}
    return own_place | process | identity | {"files": kit.files | kit.sources}


def is_final(report: Report) -> bool:
    """Whether none of the process's kernels is still to be launched."""
    return not any(outcome.get("ready") for outcome in report.get("kernels", ()))


def require_same_kit(own: Report, others: Iterable[Report]) -> None:
    """The digest covers vLLM's release, and not the versions of the neighbours that it patches."""
    faults = [
        _fault(own, other)
        for other in others
        if any(other.get(key) != own[key] for key in ("digest", "neighbours"))
    ]
    if faults:
        reason = f"it runs kit {own['digest']}, and {'; '.join(faults)}"
        refuse(reason, "Run one image, or `graft apply` one kit, on every machine", title(own))


def _fault(own: Report, other: Report) -> str:
    who = title(other) + (f" on {other['host']}" if "host" in other else "")
    if "digest" not in other:
        return f"{who} runs no kit"
    if other["digest"] == own["digest"]:
        versions = other["neighbours"].items() - own["neighbours"].items()
        return f"{who} runs it on {' and '.join(map(' '.join, sorted(versions)))}"
    files = name_differences(own["files"], other["files"]) or "no file, but in its changes' text"
    return f"{who} runs kit {other['digest']}, which differs in {files}"
