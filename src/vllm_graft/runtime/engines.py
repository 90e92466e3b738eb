"""In an engine core: checks itself and its workers, and keeps their reports for the front end."""

from collections.abc import Callable
from typing import Any

from .reports import Report, checked_report, engine_of, is_final, place, require_same_kit
from .seam import Symbol

REPORTS_METHOD = "graft_reports"

_CORE = Symbol("vllm.v1.engine.core:EngineCore", wraps="__init__", uses="model_executor")
_EXECUTOR = Symbol("vllm.v1.executor.abstract:Executor", uses="collective_rpc shutdown")


def extend_core(_loaded: object = None) -> None:
    _CORE.wrap_on_import(__init__=_init_engine)


def _init_engine(
    stock: Callable[..., None], core: Any, vllm_config: Any, *args: Any, **kwargs: Any
) -> None:
    own_place = place("engine", engine_of(vllm_config))
    checked_report(own_place)
    setattr(type(core), REPORTS_METHOD, _reports)
    stock(core, vllm_config, *args, **kwargs)
    try:
        own, workers = checked_report(own_place), _ask_workers(core, own_place["engine"])
        require_same_kit(own, workers)
    except BaseException:
        core.model_executor.shutdown()
        raise
    core._graft_reports = [own, *workers]


def _ask_workers(core: Any, engine: int) -> list[Report]:
    # A local function travels by value, so it also runs in a worker that has none of our code.
    def ask(wrapper: Any) -> Any:
        import socket

        if hasattr(wrapper, "graft_report"):
            return wrapper.graft_report()
        return {"host": socket.gethostname()}

    answers = core.model_executor.collective_rpc(ask)
    return [place("worker", engine, rank) | answer for rank, answer in enumerate(answers)]


def _reports(core: Any, afresh: bool = False) -> list[Report]:
    """As of start-up. With `afresh`, workers are asked about kernels not yet launched."""
    reports: list[Report] = core._graft_reports
    if afresh and not all(map(is_final, reports)):
        answers = core.model_executor.collective_rpc(lambda wrapper: wrapper.graft_outcomes())
        for report, outcomes in zip(reports[1:], answers, strict=True):
            report["kernels"] = outcomes
    return list(reports)
