"""Whether our kernels run in this process: the operator's switch, and the log of outcomes."""

import importlib
import importlib.util
import logging
import os
from typing import Any, Literal

from .checks import check_package

VARIABLE = "VLLM_GRAFT_KERNELS"

Mode = Literal["off", "auto", "require"]

_MODES: dict[str, Mode] = {
    **dict.fromkeys(("0", "false", "no", "off"), "off"),
    **dict.fromkeys(("", "1", "true", "yes", "on", "auto"), "auto"),
    "require": "require",
}
_logger = logging.getLogger("vllm.graft")
_outcomes: list[dict[str, Any]] = []


class KernelsRequired(RuntimeError):
    """The operator asked for our kernels, and stock code would have run."""


def kernel_mode() -> Mode:
    value = os.environ.get(VARIABLE, "")
    try:
        return _MODES[value.strip().lower()]
    except KeyError:
        raise ValueError(
            f"{VARIABLE}={value!r} is not understood. Use 0 for stock kernels, 1 for ours where "
            "they are supported, or require to refuse to start without ours."
        ) from None


def attach(adapter: str, namespace: dict[str, Any]) -> None:
    """Lets vllm_graft.adapters.<adapter> extend the stock module that an override has just run."""
    if kernel_mode() == "off":
        report_stock("all kernels", f"{VARIABLE} turns them off")
    elif importlib.util.find_spec("vllm_graft") is None:
        report_stock("all kernels", "the vllm-graft package is not installed beside vLLM")
    else:
        check_package()
        importlib.import_module(f"vllm_graft.adapters.{adapter}").extend(namespace)


def report_in_use(kernel: str, where: str) -> None:
    _record(kernel, True, where, f"{kernel} runs {where}")


def report_stock(kernel: str, reason: str) -> None:
    """Says, once, why stock code runs in a kernel's place, or refuses if ours are required."""
    if kernel_mode() == "require":
        raise KernelsRequired(
            f"{VARIABLE}=require, but stock code would run for {kernel}: {reason}. "
            f"Remove the cause, or unset {VARIABLE} to serve with stock code there."
        )
    _record(kernel, False, reason, f"stock code runs for {kernel}: {reason}")


def settled_outcomes() -> list[dict[str, Any]]:
    """What has been reported in this worker. Call it once the model is loaded."""
    if not _outcomes:
        report_stock("all kernels", "nothing in this kit attaches them")
    return list(_outcomes)


def _record(kernel: str, in_use: bool, detail: str, message: str) -> None:
    outcome = {"kernel": kernel, "in_use": in_use, "detail": detail}
    if outcome not in _outcomes:
        _outcomes.append(outcome)
        _logger.info("graft: %s", message)
