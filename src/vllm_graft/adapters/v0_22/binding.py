"""Moves a loaded model's layers to our kernels, and says what stays with stock code, and why."""

from typing import Any

import torch
from vllm._graft.kernels import report_stock

from vllm_graft.adapters import binding
from vllm_graft.adapters.v0_22 import decoder, gated_delta, linear, moe
from vllm_graft.kernels.library import Unsupported


def extend(stock: dict[str, Any]) -> None:
    binding.after_loading(stock, bind_model)


def bind_model(model: torch.nn.Module, config: Any) -> None:
    left_to_stock = "all kernels"
    try:
        binding.check_machine()
        binding.check_model(config)
        binding.bind_layers(model, config, [moe])
        left_to_stock = "all kernels but the MoE's"
        for backbone in filter(decoder.is_backbone, model.modules()):
            decoder.check_backbone(backbone, config)
            decoder.bind_backbone(backbone)
            binding.bind_layers(model, config, [decoder, linear])
            if gated_delta.is_wanted(backbone, config):
                binding.bind_layers(model, config, [gated_delta])
    except Unsupported as reason:
        report_stock(left_to_stock, str(reason))
