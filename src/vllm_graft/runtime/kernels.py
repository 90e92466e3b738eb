"""Whether our kernels run in this process: the operator's switch, and the log of outcomes."""

import functools
import importlib
import importlib.util
import logging
import os
from typing import Any, Literal

VARIABLE = "VLLM_GRAFT_KERNELS"

Mode = Literal["off", "auto", "require"]

_MODES: dict[str, Mode] = {
    **dict.fromkeys(("0", "false", "no", "off"), "off"),
    **dict.fromkeys(("", "1", "true", "yes", "on", "auto"), "auto"),
    "require": "require",
}
_logger = logging.getLogger("vllm.graft")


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
        importlib.import_module(f"vllm_graft.adapters.{adapter}").extend(namespace)


def report_in_use(kernel: str, where: str) -> None:
    _log_once(f"graft: {kernel} runs {where}")


def report_stock(kernel: str, reason: str) -> None:
    """Says, once, why stock code runs in a kernel's place, or refuses if ours are required."""
    if kernel_mode() == "require":
        raise KernelsRequired(
            f"{VARIABLE}=require, but stock code would run for {kernel}: {reason}. "
            f"Remove the cause, or unset {VARIABLE} to serve with stock code there."
        )
    _log_once(f"graft: stock code runs for {kernel}: {reason}")


@functools.cache
def _log_once(message: str) -> None:
    _logger.info("%s", message)
