"""Whether our kernels run in this process: the operator's switch, and the log of outcomes."""

import functools
import importlib
import importlib.util
import logging
import os
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from .checks import check_package
from .seam import Gone, lost_hooks

VARIABLE = "VLLM_GRAFT_KERNELS"

Mode = Literal["off", "auto", "require"]

_MODES: dict[str, Mode] = {
    **dict.fromkeys(("0", "false", "no", "off"), "off"),
    **dict.fromkeys(("", "1", "true", "yes", "on", "auto"), "auto"),
    "require": "require",
}
_HOOK = "a hook of the kit"
_logger = logging.getLogger("vllm.graft")
_outcomes: list[dict[str, Any]] = []


class KernelsRequired(RuntimeError):
    """The operator asked for our kernels, and stock code would have run."""


@dataclass(eq=False)
class _Claim:
    """A kernel that is bound, and that the log does not yet say runs."""

    kernel: str
    batches: str
    layers: "weakref.WeakSet[Any] | None"  # Those in which it has not been launched.
    launches: int = 0

    def where(self) -> str:
        if self.layers is None:
            return self.batches
        count = self.launches or len(self.layers)
        return f"in {count} layer{'s' * (count != 1)}, {self.batches}"


_claims: list[_Claim] = []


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
    elif not _has_adapters():
        report_stock("all kernels", "the vllm-graft package is not installed beside vLLM")
    else:
        check_package()
        try:
            importlib.import_module(f"vllm_graft.adapters.{adapter}").extend(namespace)
        except Gone as gone:
            report_stock(f"the adapter {adapter}", str(gone))


def report_ready(kernel: str, batches: str, layers: Iterable[object] | None = None) -> None:
    """The kernel is bound. The log says that it runs once `note_launch` has been called."""
    _claims.append(_Claim(kernel, batches, None if layers is None else weakref.WeakSet(layers)))


def note_launch(kernel: str, layer: object = None) -> None:
    for claim in [claim for claim in _claims if claim.kernel == kernel]:
        if claim.layers is None or layer in claim.layers:
            claim.launches += 1
            if claim.layers:
                claim.layers.remove(layer)
            if not claim.layers:
                _close(claim)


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


@functools.cache
def report_default(setting: str, value: object, why: str) -> None:
    """Says, once, that the kit has set what the user left unset."""
    _logger.info("graft: %s was not set, and is now %s: %s", setting, value, why)


def report_lost_hooks() -> list[dict[str, Any]]:
    """Reports each of the runtime's hooks whose target is gone, and returns those outcomes."""
    for name in lost_hooks():
        report_stock(_HOOK, f"this vLLM has no {name}")
    return [outcome for outcome in _outcomes if outcome["kernel"] == _HOOK]


def settled_outcomes() -> list[dict[str, Any]]:
    """What has been reported in this worker. Call it between steps, once the model is loaded.

    A kernel that has yet to be launched is not in use, and has `ready` set.
    """
    if not _claims and all(outcome["kernel"] == _HOOK for outcome in _outcomes):
        report_stock("all kernels", "nothing in this kit attaches them")
    for claim in [claim for claim in _claims if claim.launches]:
        _close(claim)
    ready = [
        {"kernel": claim.kernel, "in_use": False, "detail": claim.where(), "ready": True}
        for claim in _claims
        if claim.layers is None or claim.layers  # vLLM drops the layers that a drafter shares.
    ]
    for outcome in ready:
        _say_ready(outcome["kernel"], outcome["detail"])
    return [*_outcomes, *ready]


def _has_adapters() -> bool:
    """What is left of an uninstalled package can be imported, but has no origin."""
    spec = importlib.util.find_spec("vllm_graft")
    return spec is not None and spec.origin is not None


def _close(claim: _Claim) -> None:
    _claims.remove(claim)
    report_in_use(claim.kernel, claim.where())


@functools.cache
def _say_ready(kernel: str, where: str) -> None:
    _logger.info("graft: %s has not been launched yet; it is ready %s", kernel, where)


def _record(kernel: str, in_use: bool, detail: str, message: str) -> None:
    outcome = {"kernel": kernel, "in_use": in_use, "detail": detail}
    if outcome not in _outcomes:
        _outcomes.append(outcome)
        _logger.log(logging.WARNING if kernel == _HOOK else logging.INFO, "graft: %s", message)
