"""Keeps the settings that the sampler reads for each block of logits in the GPU's own memory.

Stock leaves them in host memory, so every block of every request reads them across the bus.
"""

from collections.abc import Callable
from typing import Any

import torch

from vllm_graft.adapters import binding
from vllm_graft.adapters.graft import Gone, Symbol
from vllm_graft.kernels.library import Unsupported

_SETTINGS = {
    "sampling_states": ("temperature", "seeds"),
    "penalties_state": ("repetition_penalty", "frequency_penalty", "presence_penalty"),
}
_RUNNER = Symbol(
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner", wraps="load_model", uses="device sampler"
)
_SAMPLER = Symbol(
    "vllm.v1.worker.gpu.sample.sampler:Sampler", uses="penalties_state sampling_states"
)
_READS = (
    Symbol("vllm.v1.worker.gpu.sample.states:SamplingStates", uses="seeds temperature"),
    Symbol(
        "vllm.v1.worker.gpu.sample.penalties:PenaltiesState",
        uses="frequency_penalty presence_penalty repetition_penalty",
    ),
    Symbol("vllm.v1.worker.gpu.buffer_utils:UvaBackedTensor", uses="copy_to_uva gpu"),
)


def extend(stock: dict[str, Any]) -> None:
    _RUNNER.wrap(load_model=_load_and_move_settings)


def _load_and_move_settings(
    stock: Callable[..., None], runner: Any, *args: Any, **kwargs: Any
) -> None:
    stock(runner, *args, **kwargs)
    try:
        binding.check_machine()
        binding.check_config(runner.vllm_config)
    except (Unsupported, Gone):  # Loading the weights has logged why.
        return
    if _SAMPLER.is_type_of(runner.sampler):
        move_settings(runner.sampler, runner.device)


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
