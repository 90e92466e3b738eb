"""Binds the sampler to our kernel, and keeps the settings that it reads in the GPU's own memory.

Stock leaves them in host memory, so every block of every request reads them across the bus.
"""

from collections.abc import Callable
from typing import Any

import torch

from vllm_graft.adapters import binding, top_logits
from vllm_graft.adapters.graft import Gone, Symbol, report_stock
from vllm_graft.adapters.sampler import KERNEL, SAMPLER, bind

_SETTINGS = {
    "sampling_states": ("temperature", "top_k", "top_p", "min_p", "seeds"),
    "penalties_state": ("repetition_penalty", "frequency_penalty", "presence_penalty"),
    "req_states": ("prefill_len",),
}
_RUNNER = Symbol(
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner",
    wraps="load_model",
    uses="device rejection_sampler sampler",
)
_SETTING = Symbol("vllm.v1.worker.gpu.buffer_utils:UvaBackedTensor", uses="copy_to_uva gpu")


def extend(stock: dict[str, Any]) -> None:
    _RUNNER.wrap(load_model=_load_and_bind)


def _load_and_bind(stock: Callable[..., None], runner: Any, *args: Any, **kwargs: Any) -> None:
    stock(runner, *args, **kwargs)
    if not binding.has_kernels(runner.vllm_config):
        return
    if runner.sampler is None:  # The model pools, or this is not the pipeline's last rank.
        return
    try:
        bind(runner.sampler, runner.rejection_sampler)
    except Gone as gone:
        report_stock(KERNEL, str(gone))
        return
    if SAMPLER.is_type_of(runner.sampler):
        move_settings(runner.sampler, runner.device)
    top_logits.bind(runner)


def move_settings(sampler: Any, device: torch.device) -> None:
    for owner, names in _SETTINGS.items():
        for name in names:
            _mirror(getattr(getattr(sampler, owner), name), device)


def _mirror(setting: Any, device: torch.device) -> None:
    """The copy is queued behind the steps that still read the old values."""
    publish = setting.copy_to_uva
    mirror = setting.gpu = setting.gpu.to(device, copy=True)

    def publish_and_copy() -> torch.Tensor:
        setting.gpu = mirror.copy_(publish(), non_blocking=True)
        return setting.gpu

    setting.copy_to_uva = publish_and_copy
