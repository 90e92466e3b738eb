"""vLLM's own gated-delta layer by itself, with random weights and pages as vLLM lays them out."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.utils.torch_utils import set_default_torch_dtype

from scripts.harness import inputs
from scripts.harness.standalone import engine_config, one_rank


@contextlib.contextmanager
def gated_delta_layer(
    device: torch.device, sizes: dict[str, int], drafts: int = 0, **options: Any
) -> Iterator[Any]:
    """`options` are vLLM's. The layer's projections are left empty."""
    if drafts:
        options["speculative_config"] = {"method": "mtp", "num_speculative_tokens": drafts}
    with tempfile.TemporaryDirectory() as scratch:
        config = engine_config(Path(scratch), False, sizes, **options)
        with one_rank(config, Path(scratch)), torch.no_grad():
            with set_default_torch_dtype(torch.bfloat16), device:
                text = config.model_config.hf_text_config
                layer = QwenGatedDeltaNetAttention(text, config, "layers.0.linear_attn")
            weights = inputs.gated_delta_weights(device, layer.num_k_heads, layer.num_v_heads)
            layer.conv1d.weight.copy_(weights.conv[:, None])
            layer.A_log.copy_(weights.a_log)
            layer.dt_bias.copy_(weights.dt_bias)
            layer.norm.weight.copy_(weights.norm)
            yield layer


def bind_pages(layer: Any, slots: int, byte: int = 0) -> torch.Tensor:
    """Gives the layer a cache that is filled with one byte, and returns it as [slots, bytes]."""
    size = layer.get_kv_cache_spec(layer.vllm_config).page_size_bytes
    pages = layer.A_log.new_full((slots, -(-size // 512) * 512), byte, dtype=torch.int8)
    layer.bind_kv_cache(pages[:, None, None, :size])
    return pages
