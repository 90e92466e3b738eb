"""Moves a loaded model's layers to our kernels, and says what stays with stock code, and why."""

from typing import Any

import torch

from vllm_graft.adapters import binding
from vllm_graft.adapters.graft import Gone, report_stock
from vllm_graft.adapters.v0_22 import decoder, gated_delta, linear, moe
from vllm_graft.kernels.library import Unsupported


def extend(stock: dict[str, Any]) -> None:
    binding.after_loading(stock, bind_model)
    binding.before_loading(binding.check_model)


def bind_model(model: torch.nn.Module, config: Any) -> None:
    left_to_stock = "all kernels"
    try:
        binding.check_machine()
        binding.check_model(config)
        binding.bind_layers(model, config, [moe])
        left_to_stock = "all kernels but the MoE's"
        backbones = list(filter(decoder.is_backbone, model.modules()))
        if not backbones:
            binding.require_earlier_match(decoder, model, config)
        for backbone in backbones:
            decoder.check_backbone(backbone, config)
            decoder.bind_backbone(backbone)
            binding.bind_layers(model, config, [decoder, linear])
            if gated_delta.is_wanted(backbone, config):
                binding.bind_layers(model, config, [gated_delta])
    except (Unsupported, Gone) as reason:
        report_stock(left_to_stock, str(reason))
