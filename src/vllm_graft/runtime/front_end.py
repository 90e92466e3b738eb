"""In the front end: checks itself and every engine that it drives."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from .engines import REPORTS_METHOD
from .reports import Report, checked_report, is_final, place, require_same_kit
from .seam import Symbol

FRONT_END = place("front end")

_SYNC_CLIENT = Symbol(
    "vllm.v1.engine.core_client:SyncMPClient",
    wraps="__init__",
    uses="call_utility core_engine shutdown",
)
_ASYNC_CLIENT = Symbol(
    "vllm.v1.engine.core_client:AsyncMPClient",
    wraps="get_supported_tasks_async",
    uses="_call_utility_async core_engines",
)
_logger = logging.getLogger("vllm.graft")


def extend_core_client(_loaded: object = None) -> None:
    _SYNC_CLIENT.wrap_on_import(__init__=_init_sync_client)
    # An asynchronous client cannot wait for an answer while it is built. This is its first call.
    _ASYNC_CLIENT.wrap_on_import(get_supported_tasks_async=_get_supported_tasks)


async def survey(client: Any, *, afresh: bool = False) -> list[Report]:
    """Every process's report. Engines are asked once, and again if they have been rescaled.

    With `afresh` they are also asked again while a kernel has yet to be launched.
    """
    engines = list(client.core_engines)
    surveyed, reports = getattr(client, "_graft_survey", (None, []))
    if surveyed != engines:
        reports = _judge(engines, await _ask(client, engines, return_exceptions=True))
    elif afresh and not all(map(is_final, reports)):
        answers = await _ask(client, engines, True, return_exceptions=False)
        reports = [reports[0], *(report for answer in answers for report in answer)]
    client._graft_survey = (engines, reports)
    return reports


async def _ask(client: Any, engines: list[bytes], *args: Any, return_exceptions: bool) -> list[Any]:
    # vLLM's public calls return the first engine's answer alone.
    calls = (client._call_utility_async(REPORTS_METHOD, *args, engine=one) for one in engines)
    return await asyncio.gather(*calls, return_exceptions=return_exceptions)


async def _get_supported_tasks(stock: Callable[..., Any], client: Any) -> Any:
    await survey(client)
    return await stock(client)


def _init_sync_client(stock: Callable[..., None], client: Any, *args: Any, **kwargs: Any) -> None:
    stock(client, *args, **kwargs)
    try:
        answer = client.call_utility(REPORTS_METHOD)
    except Exception as error:
        answer = error
    try:
        _judge([client.core_engine], [answer])
    except BaseException:
        client.shutdown()
        raise


def _judge(engines: list[bytes], answers: list[Any]) -> list[Report]:
    own = checked_report(FRONT_END)
    others: list[Report] = []
    for engine, answer in zip(engines, answers, strict=True):
        if not isinstance(answer, BaseException):
            others += answer
        elif f"has no attribute '{REPORTS_METHOD}'" in str(answer):
            others.append(place("engine", int.from_bytes(engine, "little")))
        else:
            raise answer
    # Each engine has vouched that its workers run what it runs.
    require_same_kit(own, (report for report in others if report["role"] == "engine"))
    workers = len(others) - len(engines)
    _logger.info("graft: one kit runs everywhere (engines: %d, workers: %d)", len(engines), workers)
    return [own, *others]
