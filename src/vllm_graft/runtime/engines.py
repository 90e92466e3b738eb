"""In an engine core: checks itself and its workers, and keeps their reports for the front end."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from .hooks import around
from .reports import Report, checked_report, engine_of, place, require_same_kit

REPORTS_METHOD = "graft_reports"


def extend_core(module: ModuleType) -> None:
    around(module.EngineCore, "__init__", _init_engine)
    setattr(module.EngineCore, REPORTS_METHOD, _reports)


def _init_engine(
    stock: Callable[..., None], core: Any, vllm_config: Any, *args: Any, **kwargs: Any
) -> None:
    own_place = place("engine", engine_of(vllm_config))
    checked_report(own_place)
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

        if hasattr(type(wrapper), "graft_report"):
            return wrapper.graft_report()
        return {"host": socket.gethostname()}

    answers = core.model_executor.collective_rpc(ask)
    return [place("worker", engine, rank) | answer for rank, answer in enumerate(answers)]


def _reports(core: Any) -> list[Report]:
    """As of start-up, so that asking never interrupts a worker."""
    return list(core._graft_reports)
