"""The pytest side of `graft prove`: picks each proof's tests, and reports how each one ends.

It is copied beside the scratch vLLM, whose interpreter may not have vllm_graft.
"""

from __future__ import annotations

import importlib.util
import json
import os
import re
import signal
import traceback
from collections.abc import Generator
from itertools import chain, product
from pathlib import Path
from typing import Any

import pytest

_SITE = Path(__file__).resolve().parent
_MISTAKES = (ImportError, NameError, SyntaxError)
_TRACE_LINES = 40
_NO_HARDWARE = "missing hardware"


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--graft-request")


def pytest_configure(config: Any) -> None:
    # graft stops a proof with SIGINT, which a shell's background job starts out ignoring.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    config.addinivalue_line("markers", "gpu: needs a GPU")
    request = json.loads(Path(config.getoption("--graft-request")).read_text())
    config.pluginmanager.register(_Reporter(request["proofs"], Path(request["events"])))
    config.pluginmanager.register(_FoldersOnce())
    if request["plain_faults"]:
        config.pluginmanager.register(_PlainFaults())


class _FoldersOnce:
    """pytest would collect a folder again for each of its files that it is given."""

    def __init__(self) -> None:
        self._reports: dict[Any, Any] = {}

    @pytest.hookimpl(tryfirst=True, specname="pytest_make_collect_report")
    def pytest_recall_folder(self, collector: Any) -> Any:
        return self._reports.get(collector)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: Any) -> Generator[None, Any, None]:
        report = (yield).get_result()
        if collector.path.is_dir():
            self._reports[collector] = report


class _PlainFaults:
    """Gives an expected failure Python's traceback. For its own, pytest parses whole files."""

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: Any, call: Any) -> Generator[None, Any, None]:
        options, style = item.config.option, item.config.option.tbstyle
        if call.when == "call" and call.excinfo and _shows_a_fault(call.excinfo.value):
            options.tbstyle = "native"
        yield
        options.tbstyle = style


class _Reporter:
    def __init__(self, proofs: list[str], events: Path) -> None:
        self._proofs, self._events = proofs, events
        self._kit, self._graft = Path.cwd(), os.getppid()
        self._proofs_of: dict[str, list[str]] = {}
        self._uncollected: list[Any] = []

    def _emit(self, event: str, **fields: object) -> None:
        with self._events.open("a") as events:
            events.write(json.dumps({"event": event, **fields}) + "\n")

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            self._uncollected.append(report)

    def pytest_collection_modifyitems(self, config: Any, items: list[Any]) -> None:
        spec = importlib.util.find_spec("vllm")
        if not (spec and spec.origin and _is_vllm(spec.origin)):
            self._emit("foreign", origin=spec and spec.origin)
            pytest.exit("another vLLM is ahead on the path")
        wanted: dict[Path, dict[str, list[str]]] = {}
        for proof in self._proofs:
            path, _, name = proof.partition("::")
            wanted.setdefault((self._kit / path).resolve(), {}).setdefault(name, []).append(proof)
        for item in items:
            for place, name in product(_places(item.path), _names(item.nodeid)):
                for proof in wanted.get(place, {}).get(name, ()):
                    self._proofs_of.setdefault(item.nodeid, []).append(proof)
        self._report_uncollected(config.rootpath, wanted)
        items[:] = [item for item in items if item.nodeid in self._proofs_of]

    def _report_uncollected(self, root: Path, wanted: dict[Path, dict[str, list[str]]]) -> None:
        """A file or folder that fails to collect ends each proof in it, or around it."""
        within: dict[Path, list[Path]] = {}
        for place in wanted:
            for folder in place.parents:
                within.setdefault(folder, []).append(place)
        for report in self._uncollected:
            failed = _places(root / report.nodeid.partition("::")[0])
            for place in (*failed, *within.get(failed[0], ())):
                for proof in chain.from_iterable(wanted.get(place, {}).values()):
                    self._emit("uncollected", proof=proof, **_uncollected(report))

    def pytest_collection_finish(self, session: Any) -> None:
        tests: dict[str, list[str]] = {}
        for item in session.items:
            for proof in self._proofs_of[item.nodeid]:
                tests.setdefault(proof, []).append(item.nodeid)
        self._emit("collected", tests=tests)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        if os.getppid() != self._graft:
            pytest.exit("graft has gone")
        self._emit("start", test=nodeid)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self._emit("finish", test=nodeid)

    def pytest_runtest_setup(self, item: Any) -> None:
        if _lacks_its_gpu(item):
            pytest.skip("needs a GPU")

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: Any, call: Any) -> Generator[None, Any, None]:
        report = (yield).get_result()
        if call.when == "call" or not report.passed:
            ending = _ending(report, call)
            if report.skipped and _lacks_its_gpu(item):  # Whoever skipped it, it could not run.
                ending["unexcused"] = ""
            self._emit("result", test=item.nodeid, **ending)


def _places(path: Path) -> list[Path]:
    """The real path, then each folder around it."""
    path = path.resolve()
    return [path, *path.parents]


def _names(nodeid: str) -> set[str]:
    """What a proof may call this test: itself, its class, its parametrised function, or nothing."""
    own = nodeid.partition("::")[2]
    return {"", own, *(own[: end.start()] for end in re.finditer(r"::|\[", own))}


def _is_vllm(filename: str) -> bool:
    return Path(filename).parent.resolve().is_relative_to(_SITE / "vllm")


def _lacks_its_gpu(item: Any) -> bool:
    return item.get_closest_marker("gpu") is not None and not _has_gpu()


def _has_gpu() -> bool:
    if importlib.util.find_spec("torch") is None:
        return False
    import torch

    return bool(torch.cuda.device_count())  # Unlike is_available, this leaves forking possible.


def _uncollected(report: Any) -> dict[str, str]:
    if report.skipped:
        return _skip(report)
    last_line = report.longreprtext.strip().rpartition("\n")[2].removeprefix("E ").strip()
    return {"outcome": "error", "reason": last_line, "trace": _trace(report)}


def _ending(report: Any, call: Any) -> dict[str, str]:
    if report.passed:
        return {"outcome": "passed"}
    if report.skipped:
        return _skip(report)
    if call.excinfo is None:
        return {"outcome": "error", "reason": report.longreprtext}
    error = call.excinfo.value
    reason = f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0].removesuffix(": ")
    if call.when != "call":
        return {"outcome": "error", "reason": f"in {call.when}: {reason}", "trace": _trace(report)}
    outcome = "failed" if _shows_a_fault(error) else "error"
    return {"outcome": outcome, "reason": reason, "trace": _trace(report)}


def _shows_a_fault(error: BaseException) -> bool:
    """Whether an assertion failed or vLLM's code raised, and not for want of a name or a module."""
    if isinstance(error, AssertionError | pytest.fail.Exception):
        return True
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    within = [code.co_name for code in codes if _is_vllm(code.co_filename)]
    # vLLM's lazy modules raise a misspelt name's AttributeError themselves.
    only_looked_up = set(within) <= {"__getattr__"}
    return not (isinstance(error, _MISTAKES) or only_looked_up or "<module>" in within[:1])


def _skip(report: Any) -> dict[str, str]:
    reason = _skip_reason(report) or "it gives no reason"
    unexcused = "" if reason.lower().startswith(_NO_HARDWARE) else reason
    return {"outcome": "skipped", "reason": reason, "unexcused": unexcused}


def _skip_reason(report: Any) -> str:
    if hasattr(report, "wasxfail"):
        return "it is marked xfail"
    return str(report.longrepr[2]).removeprefix("Skipped: ")


def _trace(report: Any) -> str:
    return "\n".join(report.longreprtext.splitlines()[-_TRACE_LINES:])
