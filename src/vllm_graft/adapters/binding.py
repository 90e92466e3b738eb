"""Moves a loaded model's layers to our kernels, and says what stays with stock code, and why."""

import collections
import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch

from vllm_graft.adapters import (
    dense_mlp,
    fused_attention,
    gated_delta,
    gated_delta_prefill,
    left_to_stock,
    linear,
    moe,
    norm,
    prompt_norms,
    routed_experts,
    state_ring,
    stored_weights,
    wide_linear,
)
from vllm_graft.adapters.graft import Gone, Symbol, report_ready, report_stock, require_declared
from vllm_graft.adapters.protocol import Adapter
from vllm_graft.kernels import library
from vllm_graft.kernels.library import Unsupported, require

COMPILATION_MODE = Symbol("vllm.config.compilation:CompilationMode", uses="NONE")
PLATFORM = Symbol("vllm.platforms:current_platform")
_LOADER = Symbol(
    "vllm.model_executor.model_loader.utils", wraps="initialize_model process_weights_after_loading"
)
_CURRENT_CONFIG = Symbol("vllm.config.vllm:get_current_vllm_config_or_none")
_ENVS = Symbol("vllm.envs", uses="VLLM_BATCH_INVARIANT")
_READS = (
    Symbol("vllm.config.vllm:VllmConfig", uses="lora_config offload_config"),
    Symbol("vllm.config.compilation:CompilationConfig", uses="mode"),
    Symbol("vllm.config.model:ModelConfig", uses="dtype hf_text_config"),
    Symbol("vllm.config.offload:UVAOffloadConfig", uses="cpu_offload_gb"),
    Symbol("vllm.config.offload:PrefetchOffloadConfig", uses="offload_group_size"),
    Symbol("vllm.config.parallel:ParallelConfig", uses="use_ubatching"),
)

_ADAPTERS: tuple[Adapter, ...] = (
    routed_experts,
    moe,
    dense_mlp,
    state_ring,
    gated_delta,
    gated_delta_prefill,
    fused_attention,
    linear,
    wide_linear,
    norm,
    prompt_norms,
)
_MODEL_TYPES = ("qwen3_5_text", "qwen3_5_moe_text")

# The kernels whose adapters have found a layer. A drafter, which loads later, need not have one.
_matched: set[str] = set()


def extend(stock: dict[str, Any]) -> None:
    after_loading(stock, bind_model)
    before_loading(check_for_layers)


def before_loading(check: Callable[[Any], None]) -> None:
    """`check` raises `Unsupported` for a configuration in which none of our kernels runs."""
    _LOADER.wrap(initialize_model=functools.partial(_initialize_model, check))


def after_loading(stock: dict[str, Any], bind: Callable[[torch.nn.Module, Any], None]) -> None:
    _LOADER.wrap(process_weights_after_loading=functools.partial(_process_weights, bind))


def _initialize_model(
    check: Callable[[Any], None], stock: Callable[..., Any], vllm_config: Any, **options: Any
) -> Any:
    try:
        check_machine()
        check(vllm_config)
        stored_weights.keep_as_stored(vllm_config)
    except Unsupported:
        pass  # Binding says why.
    except Gone as gone:
        report_stock("the checkpoint's weights", str(gone))
    return stock(vllm_config, **options)


def _process_weights(
    bind: Callable[[torch.nn.Module, Any], None],
    stock: Callable[..., None],
    model: torch.nn.Module,
    *args: Any,
    **kwargs: Any,
) -> None:
    stock(model, *args, **kwargs)
    bind(model, _CURRENT_CONFIG())


def bind_model(model: torch.nn.Module, config: Any) -> None:
    try:
        check_machine()
        check_for_layers(config)
    except (Unsupported, Gone) as reason:
        report_stock("all kernels", str(reason))
        return
    bind_layers(model, config, _ADAPTERS)
    left_to_stock.say_layers(model)
    if (model_type := config.model_config.hf_text_config.model_type) not in _MODEL_TYPES:
        left_to_stock.say("sampling and the launch of each step", f"the model is {model_type}")


def bind_layers(model: torch.nn.Module, config: Any, adapters: Iterable[Adapter]) -> None:
    for adapter in adapters:
        try:
            require_declared(adapter)
            _bind_covered(adapter, model, config)
        except Gone as gone:
            report_stock(adapter.KERNEL, str(gone))


def _bind_covered(adapter: Adapter, model: torch.nn.Module, config: Any) -> None:
    bound: dict[str, list[torch.nn.Module]] = collections.defaultdict(list)
    for name, layer in model.named_modules():
        if adapter.covers(name, layer):
            _matched.add(adapter.KERNEL)
            try:
                parts = getattr(layer, "layers", [layer])  # A whole model counts as its layers.
                bound[adapter.bind(layer, config) or adapter.BATCHES].extend(parts)
            except Unsupported as reason:
                report_stock(adapter.KERNEL, str(reason))
    for batches, layers in bound.items():
        report_ready(adapter.KERNEL, batches, layers)
    require_earlier_match(adapter, model, config)


def require_earlier_match(adapter: Adapter, model: torch.nn.Module, config: Any) -> None:
    """Reports an adapter that is meant for the model, and has yet to find a layer."""
    if adapter.KERNEL not in _matched and adapter.is_meant_for(config):
        report_stock(adapter.KERNEL, f"its adapter matches no layer of {type(model).__name__}")


def has_kernels(config: Any) -> bool:
    """Whether this worker runs ours around the layers too. If not, loading has logged why."""
    try:
        check_machine()
        check_config(config)
    except (Unsupported, Gone):
        return False
    return True


def check_machine() -> None:
    require(
        PLATFORM.value.is_cuda() and torch.cuda.get_device_capability() == (9, 0),
        "they need a Hopper GPU (H100 or H200)",
    )
    library.load()


def check_for_layers(config: Any) -> None:
    """An adapter judges each layer by itself, so any model with gated-delta layers may try."""
    check_config(config, any_hybrid=True)


def check_config(config: Any, any_hybrid: bool = False) -> None:
    check_model(config, any_hybrid)
    require(config.compilation_config.mode == COMPILATION_MODE.value.NONE, "torch.compile is on")


def check_model(config: Any, any_hybrid: bool = False) -> None:
    """What holds on every release."""
    require_declared(sys.modules[__name__])
    require(config is not None, "the model was loaded outside a vLLM worker")
    text = config.model_config.hf_text_config
    if any_hybrid:
        require(
            hasattr(text, "linear_num_value_heads") and hasattr(text, "layer_types"),
            f"{text.model_type} has no gated-delta layers",
        )
    else:
        require(
            text.model_type in _MODEL_TYPES,
            f"they are for Qwen3.5 and Qwen3.6, not {text.model_type}",
        )
    require(config.model_config.dtype == torch.bfloat16, "the activations are not BF16")
    require(config.lora_config is None, "LoRA is on")
    require(not _ENVS.value.VLLM_BATCH_INVARIANT, "batch-invariant mode is on")
    require(not config.parallel_config.use_ubatching, "micro-batching is on")
    offload = config.offload_config
    require(
        not offload.uva.cpu_offload_gb and not offload.prefetch.offload_group_size,
        "weights are offloaded",
    )
