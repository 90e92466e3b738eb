"""Builds real vLLM layers without an engine."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from vllm.utils.torch_utils import set_default_torch_dtype

from scripts.harness import geometry
from scripts.harness.standalone import engine_config, one_rank
from tests.kernels import emulator

_SMALL = {
    "hidden_size": 256,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
}


@contextlib.contextmanager
def decoder_layer(folder, is_fp8):
    from vllm.models.qwen3_5.nvidia import model

    with building(folder, is_fp8, model) as config:
        with set_default_torch_dtype(torch.bfloat16), _hopper_back_ends():
            layer = model.Qwen3_5DecoderLayer(
                config, "linear_attention", "language_model.model.layers.0"
            )
        geometry.refill(layer)
        yield SimpleNamespace(layer=layer, config=config)


@contextlib.contextmanager
def building(folder, is_fp8, model):
    """The configuration and the process group that the layers in the module `model` need."""
    from vllm.model_executor.model_loader.utils import configure_quant_config

    config = engine_config(folder, is_fp8, _SMALL)
    if is_fp8:
        configure_quant_config(config.quant_config, model.Qwen3_5MoeForConditionalGeneration)

    emulator.load()
    with one_rank(config, folder):
        yield config


@contextlib.contextmanager
def named_back_ends():
    """Stands in for the GPU where vLLM chooses its back ends. They are named, and never run."""
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as bf16
    from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
    from vllm.model_executor.layers.quantization import fp8

    from vllm_graft.runtime.seam import Symbol  # No adapter can be imported on stock vLLM.

    cutlass = Symbol("vllm.model_executor.kernels.linear:CutlassFp8BlockLinearKernel").value
    with pytest.MonkeyPatch.context() as patch:
        bf16_choice = (bf16.UnquantizedMoeBackend.TRITON, None)
        patch.setattr(bf16, "select_unquantized_moe_backend", lambda *_, **__: bf16_choice)
        patch.setattr(fp8, "select_fp8_moe_backend", lambda **_: (Fp8MoeBackend.TRITON, None))
        patch.setattr(fp8, "init_fp8_linear_kernel", lambda **_: cutlass.__new__(cutlass))
        yield patch


@contextlib.contextmanager
def _hopper_back_ends():
    from vllm.model_executor.layers.fused_moe.router import router_factory
    from vllm.model_executor.layers.quantization import fp8

    with named_back_ends() as patch:
        patch.setattr(router_factory, "current_platform", SimpleNamespace(is_cpu=lambda: False))
        patch.setattr(fp8, "expose_input_quant_key", _take_fp8_from_producers, raising=False)
        yield


def _take_fp8_from_producers(layer, kernel):
    """As the CUTLASS back end does, from the releases that let the norm quantise for it."""
    from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8Dynamic128Sym

    layer._input_quant_key = kFp8Dynamic128Sym
