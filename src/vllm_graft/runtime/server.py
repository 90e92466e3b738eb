"""In the API server: publishes every process's report, on a route and as Prometheus gauges."""

import asyncio
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .front_end import survey
from .hooks import around
from .identity import installed_kit
from .layout import ROUTE
from .refusal import BrokenInstallError
from .reports import Report

_UNSUPPORTED = "this server has no V1 engine to ask"


def extend_launcher(module: ModuleType) -> None:
    # Not `build_app`: in older releases its module can run as __main__, which no import sees.
    around(module, "serve_http", _serve_http)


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
            # Shielded, because vLLM's output loop does not expect a call to be cancelled.
            reports = await asyncio.shield(survey(client))
        except BrokenInstallError as error:
            return JSONResponse({"error": str(error)}, 503)
        _set_gauges(reports)
        return JSONResponse(_document(reports))

    if client is not None:
        _set_gauges(await survey(client))
    app.add_api_route(ROUTE, kit_status, methods=["GET"])
    return await stock(app, *args, **kwargs)


def _document(reports: list[Report]) -> dict[str, Any]:
    kit = installed_kit()
    processes = [{key: value for key, value in r.items() if key != "files"} for r in reports]
    return {
        "digest": kit.digest,
        "release": kit.release,
        "changes": kit.changes,
        "processes": processes,
    }


def _set_gauges(reports: list[Report]) -> None:
    kits, kernels = _gauges()
    for report in reports:
        where = ["" if report[key] is None else report[key] for key in ("engine", "rank")]
        kits.labels(report["role"], *where, report["digest"]).set(1)
        for outcome in report["kernels"]:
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
