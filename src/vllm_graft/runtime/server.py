"""In the API server: publishes every process's report, on a route and as Prometheus gauges."""

import asyncio
import functools
from collections.abc import Callable
from typing import Any

from .front_end import survey
from .identity import installed_kit
from .layout import ROUTE
from .refusal import BrokenInstallError
from .reports import Report, is_final
from .seam import Symbol

_UNSUPPORTED = "this server has no V1 engine to ask"
_FIRST_LOOK_SECONDS = 5

# Not `build_app`: in older releases its module can run as __main__, which no import sees.
_LAUNCHER = Symbol("vllm.entrypoints.launchers.launcher", wraps="serve_http")
_ENGINE = Symbol("vllm.v1.engine.async_llm:AsyncLLM", uses="engine_core errored")


def extend_launcher(_loaded: object = None) -> None:
    _LAUNCHER.wrap_on_import(serve_http=_serve_http)


async def _serve_http(stock: Callable[..., Any], app: Any, *args: Any, **kwargs: Any) -> Any:
    from fastapi.responses import JSONResponse

    engine = getattr(app.state, "engine_client", None)
    client = getattr(engine, "engine_core", None)

    async def kit_status() -> JSONResponse:
        """The kit and the kernels in each process of this server."""
        if engine is None or client is None:
            return JSONResponse({"error": _UNSUPPORTED}, 501)
        if engine.errored:
            return JSONResponse({"error": "an engine has died"}, 503)
        try:
            return JSONResponse(_document(await _look(client)))
        except BrokenInstallError as error:
            return JSONResponse({"error": str(error)}, 503)

    app.add_api_route(ROUTE, kit_status, methods=["GET"])
    if client is None:
        return await stock(app, *args, **kwargs)
    _set_gauges(await survey(client))
    watch = asyncio.create_task(_watch_first_launches(engine, client))
    try:
        return await stock(app, *args, **kwargs)
    finally:
        watch.cancel()


async def _look(client: Any) -> list[Report]:
    # Shielded, because vLLM's output loop does not expect a call to be cancelled.
    reports = await asyncio.shield(survey(client, afresh=True))
    _set_gauges(reports)
    return reports


async def _watch_first_launches(engine: Any, client: Any) -> None:
    """Keeps the gauges true. It asks ever more rarely, as a kernel may never get a batch."""
    reports, seconds = await survey(client), _FIRST_LOOK_SECONDS
    while not all(map(is_final, reports)):
        await asyncio.sleep(seconds)
        if engine.errored:
            return
        reports, seconds = await _look(client), 2 * seconds


def _document(reports: list[Report]) -> dict[str, Any]:
    kit = installed_kit()
    processes = [{key: value for key, value in r.items() if key != "files"} for r in reports]
    return {
        "digest": kit.digest,
        "release": kit.release,
        "changes": kit.changes,
        "kits": [{"name": name, "changes": changes} for name, changes in kit.kits.items()],
        "neighbours": [{"name": name, "version": found} for name, found in kit.neighbours.items()],
        "processes": processes,
    }


def _set_gauges(reports: list[Report]) -> None:
    kits, kernels = _gauges()
    for report in reports:
        where = ["" if report[key] is None else report[key] for key in ("engine", "rank")]
        kits.labels(report["role"], *where, report["digest"]).set(1)
        for outcome in (outcome for outcome in report["kernels"] if not outcome.get("ready")):
            kernels.labels(*where, outcome["kernel"], outcome["detail"]).set(outcome["in_use"])


@functools.cache
def _gauges() -> tuple[Any, Any]:
    from prometheus_client import Gauge

    # Without "vllm" in their names: vLLM unregisters such gauges whenever it makes its own.
    gauge = functools.partial(Gauge, multiprocess_mode="livemax")
    return (
        gauge(
            "graft_kit_info",
            "The digest of the kit that each process runs.",
            ("role", "engine", "rank", "digest"),
        ),
        gauge(
            "graft_kernel_in_use",
            "1 where a worker runs vllm-graft's kernel, and 0 where it runs stock code.",
            ("engine", "rank", "kernel", "detail"),
        ),
    )
