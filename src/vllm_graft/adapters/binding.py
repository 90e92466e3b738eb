"""Moves a loaded model's layers to our kernels, and says what stays with stock code, and why."""

import collections
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from vllm import envs
from vllm._graft.kernels import report_in_use, report_stock
from vllm.config import CompilationMode, get_current_vllm_config_or_none
from vllm.platforms import current_platform

from vllm_graft.adapters import gated_delta, gated_delta_prefill, linear, moe, norm
from vllm_graft.kernels import library
from vllm_graft.kernels.library import Unsupported, require

_ADAPTERS = (moe, gated_delta, gated_delta_prefill, linear, norm)
_MODEL_TYPES = ("qwen3_5_text", "qwen3_5_moe_text")


def extend(stock: dict[str, Any]) -> None:
    after_loading(stock, bind_model)


def after_loading(stock: dict[str, Any], bind: Callable[[torch.nn.Module, Any], None]) -> None:
    process_weights = stock["process_weights_after_loading"]

    @functools.wraps(process_weights)
    def process_weights_and_bind(model: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        process_weights(model, *args, **kwargs)
        bind(model, get_current_vllm_config_or_none())

    stock["process_weights_after_loading"] = process_weights_and_bind


def bind_model(model: torch.nn.Module, config: Any) -> None:
    try:
        check_machine()
        check_config(config)
    except Unsupported as reason:
        report_stock("all kernels", str(reason))
        return
    bind_layers(model, config, _ADAPTERS)


def bind_layers(model: torch.nn.Module, config: Any, adapters: Iterable[Any]) -> None:
    for adapter in adapters:
        bound: collections.Counter[str] = collections.Counter()
        for name, layer in model.named_modules():
            if adapter.covers(name, layer):
                try:
                    bound[adapter.bind(layer, config) or adapter.BATCHES] += 1
                except Unsupported as reason:
                    report_stock(adapter.KERNEL, str(reason))
        for batches, layers in bound.items():
            report_in_use(adapter.KERNEL, f"in {layers} layers, {batches}")


def check_machine() -> None:
    require(
        current_platform.is_cuda() and torch.cuda.get_device_capability() == (9, 0),
        "they need a Hopper GPU (H100 or H200)",
    )
    library.load()


def check_config(config: Any) -> None:
    check_model(config)
    require(config.compilation_config.mode == CompilationMode.NONE, "torch.compile is on")


def check_model(config: Any) -> None:
    """What holds on every release."""
    require(config is not None, "the model was loaded outside a vLLM worker")
    model_type = config.model_config.hf_text_config.model_type
    require(model_type in _MODEL_TYPES, f"they are for Qwen3.5 and Qwen3.6, not {model_type}")
    require(config.model_config.dtype == torch.bfloat16, "the activations are not BF16")
    require(config.lora_config is None, "LoRA is on")
    require(not envs.VLLM_BATCH_INVARIANT, "batch-invariant mode is on")
    require(not config.parallel_config.use_ubatching, "micro-batching is on")
    offload = config.offload_config
    require(
        not offload.uva.cpu_offload_gb and not offload.prefetch.offload_group_size,
        "weights are offloaded",
    )
