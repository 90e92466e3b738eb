"""Keeps the settings that the sampler reads for each block of logits in the GPU's own memory.

Stock leaves them in host memory, so every block of every request reads them across the bus.
"""

import functools
from typing import Any

import torch

from vllm_graft.adapters import binding
from vllm_graft.kernels.library import Unsupported

_SETTINGS = {
    "sampling_states": ("temperature", "seeds"),
    "penalties_state": ("repetition_penalty", "frequency_penalty", "presence_penalty"),
}


def extend(stock: dict[str, Any]) -> None:
    runner_class = stock["GPUModelRunner"]
    load_model = runner_class.load_model

    @functools.wraps(load_model)
    def load_and_move_settings(runner: Any, *args: Any, **kwargs: Any) -> None:
        load_model(runner, *args, **kwargs)
        try:
            binding.check_machine()
            binding.check_config(runner.vllm_config)
        except Unsupported:  # Loading the weights has logged why.
            return
        if type(runner.sampler).__name__ == "Sampler":
            move_settings(runner.sampler, runner.device)

    runner_class.load_model = load_and_move_settings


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
