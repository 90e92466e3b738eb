"""Triton's interpreter cannot multiply in BF16, so a CPU places image patches with torch."""

from vllm.model_executor.models import qwen3_vl

qwen3_vl.triton_pos_embed_interpolate = qwen3_vl.pos_embed_interpolate_native


class Extension:
    """For `--worker-extension-cls`, which imports this module in the worker."""
