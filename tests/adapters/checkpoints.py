"""One-layer checkpoints in each format of the model family, and vLLM's models loaded from them."""

import contextlib
import importlib
import json
import os
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import transformers
from safetensors.torch import save_file
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.torch_utils import set_default_torch_dtype

from scripts.harness import geometry
from scripts.harness.accuracy import checkpoint_views
from scripts.harness.standalone import one_rank
from tests.adapters import formats, layers
from tests.kernels import emulator

_SIZES = layers._SMALL | {
    "dtype": "bfloat16",
    "mamba_ssm_dtype": "float32",
    "vocab_size": 128,
    "num_hidden_layers": 1,
    "layer_types": ["linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "intermediate_size": 384,
    "output_gate_type": "silu",
}
# Each model's class in transformers, which is its name in vLLM too, and its module for CUDA there.
MODELS = {
    "Qwen3.5": ("Qwen3_5MoeForCausalLM", "vllm.models.qwen3_5.nvidia.model"),
    "dense Qwen3.5": ("Qwen3_5ForCausalLM", "vllm.models.qwen3_5.nvidia.model"),
    "Qwen3-Next": ("Qwen3NextForCausalLM", "vllm.model_executor.models.qwen3_next"),
    "Qwen4Exp": ("Qwen4ExpForCausalLM", "vllm.models.qwen4_exp.nvidia.model"),
}


@torch.no_grad()
def write(folder, model, weights, **sizes):
    """Returns transformers' model, which holds exactly the checkpoint's values in FP32."""
    kind, stored_as = getattr(transformers, MODELS[model][0]), formats.FORMATS[weights]
    fields = _SIZES | sizes
    if model.startswith("dense"):
        fields = {name: value for name, value in fields.items() if "expert" not in name}
    reference = kind(kind.config_class(**fields)).float().eval()
    geometry.refill(reference)
    tensors, kept = {}, []
    for name, weight in checkpoint_views(reference):
        module = name.removesuffix(".weight")
        if weight.dim() == 2 and module.endswith(stored_as.projections):
            parts, values = stored_as.pack(weight)
            tensors |= {f"{module}.{part}": tensor.contiguous() for part, tensor in parts.items()}
        else:
            tensors[name] = values = weight.bfloat16()
            kept += [module] * (weight.dim() > 1)
        weight.copy_(values)
    save_file(tensors, folder / "model.safetensors")
    config = reference.config.to_dict() | {"architectures": [kind.__name__], "dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config | stored_as.describe(kept)))
    return reference


def engine_config(folder, model, **options):
    """vLLM would inspect the model in a process of its own, and give a CPU another class."""
    from vllm.model_executor.models import registry

    name, _ = MODELS[model]
    known = registry._RegisteredModel.from_model_cls(_class_of(model))
    with patch.dict(registry.ModelRegistry.models, {name: known}), patch.dict(os.environ):
        return EngineArgs(
            str(folder), skip_tokenizer_init=True, max_model_len=256, enforce_eager=True, **options
        ).create_engine_config()


def _class_of(model):
    name, module = MODELS[model]
    return getattr(importlib.import_module(module), name)


def load(config, model, weights):
    """Through vLLM's loader, up to where a GPU's back ends would take the weights."""
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.model_loader.utils import initialize_model

    with set_default_torch_dtype(torch.bfloat16), back_ends(formats.FORMATS[weights].unpack):
        built = initialize_model(config, model_class=_class_of(model))
    get_model_loader(config.load_config).load_weights(built, config.model_config)
    for layer in built.modules():
        if hasattr(layer, "quant_method"):
            layer.cpu_linear = torch.nn.functional.linear  # Stock's BF16 product on a CPU.
    return built.requires_grad_(False)


def import_back_ends():
    """Once, for ranks that are then forked."""
    with back_ends(None):
        pass


@contextlib.contextmanager
def back_ends(unpack):
    """Stands in for the GPU's products with quantised weights, and names its MoE back ends."""
    from vllm.model_executor.kernels.linear import CutlassFp8BlockLinearKernel
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
    from vllm.model_executor.layers.fused_moe.oracle import fp8, int_wna16, nvfp4
    from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as gated_delta
    from vllm.model_executor.layers.quantization import auto_awq, auto_gptq, modelopt
    from vllm.model_executor.layers.quantization import fp8 as fp8_format
    from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
        compressed_tensors_moe_w8a8_fp8 as compressed_moe,
    )
    from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
        compressed_tensors_w8a8_fp8 as compressed,
    )

    def product(layer, x, bias=None):
        return (x.double() @ unpack(layer).T).bfloat16()

    def cutlass(**_):
        kernel = CutlassFp8BlockLinearKernel.__new__(CutlassFp8BlockLinearKernel)
        kernel.apply_weights, kernel.process_weights_after_loading = product, lambda _: None
        return kernel

    def marlin(*_, **__):
        return SimpleNamespace(apply_weights=product, input_quant_key=lambda: None)

    def replicates_ba(
        layer, quant_config, stock=gated_delta.QwenGatedDeltaNetAttention.maybe_disable_tp
    ):
        with patch.object(type(gated_delta.current_platform), "is_cuda", lambda _: True):
            return stock(layer, quant_config)

    def choose(backend, experts=None):
        return lambda *_, **__: (backend, experts)

    with layers._hopper_back_ends(), pytest.MonkeyPatch.context() as use:
        for module in (fp8_format, compressed):
            use.setattr(module, "init_fp8_linear_kernel", cutlass)
        for module in (fp8_format, compressed_moe):
            triton = choose(fp8.Fp8MoeBackend.TRITON, TritonExperts)
            use.setattr(module, "select_fp8_moe_backend", triton)
        for module in (auto_awq, auto_gptq):
            use.setattr(module, "choose_mp_linear_kernel", lambda _: marlin)
            use.setattr(
                module, "select_wna16_moe_backend", choose(int_wna16.WNA16MoEBackend.MARLIN)
            )
        use.setattr(modelopt, "init_nvfp4_linear_kernel", marlin)
        use.setattr(modelopt, "select_nvfp4_moe_backend", choose(nvfp4.NvFp4MoeBackend.MARLIN))
        use.setattr(compressed, "expose_input_quant_key", layers._take_fp8_from_producers)
        use.setattr(gated_delta.QwenGatedDeltaNetAttention, "maybe_disable_tp", replicates_ba)
        yield


@contextlib.contextmanager
def loaded(folder, model, weights, **sizes):
    reference, config = write(folder, model, weights, **sizes), engine_config(folder, model)
    emulator.load()
    with one_rank(config, folder), torch.no_grad():
        ours = load(config, model, weights)
        yield SimpleNamespace(
            model=ours,
            config=config,
            layer=ours.model.layers[0],
            reference=reference.model.layers[0],
        )
