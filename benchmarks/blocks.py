"""vLLM's own MoE blocks on the GPU, without an engine."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch

from scripts.harness import geometry


@contextlib.contextmanager
def stock_blocks(
    folder: Path, is_fp8: bool, layers: int = 1, backend: str = "auto", **sizes: int
) -> Iterator[torch.nn.ModuleList]:
    """Each block is the `mlp` of a layer. `sizes` replace fields of the model's config."""
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.model_loader.utils import configure_quant_config
    from vllm.models.qwen3_5.nvidia import model as qwen
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.worker.workspace import init_workspace_manager

    from scripts.harness.standalone import engine_config, one_rank

    config = engine_config(folder, is_fp8, sizes, moe_backend=backend, enforce_eager=False)
    if is_fp8:
        configure_quant_config(config.quant_config, qwen.Qwen3_5MoeForConditionalGeneration)
    with one_rank(config, folder):
        init_workspace_manager(torch.device("cuda"))
        with set_default_torch_dtype(torch.bfloat16), torch.device("cuda"):
            names = (f"language_model.model.layers.{index}.mlp" for index in range(layers))
            blocks = (qwen.Qwen3NextSparseMoeBlock(config, name) for name in names)
            model = torch.nn.ModuleList(torch.nn.ModuleDict({"mlp": block}) for block in blocks)
            geometry.refill(model)
            for layer in model.modules():
                if method := getattr(layer, "quant_method", None):
                    method.process_weights_after_loading(layer)
        with set_forward_context({}, config), torch.inference_mode():
            yield model
