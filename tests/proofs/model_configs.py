"""Model folders with a config and no weights: enough for vLLM to configure an engine."""

import json
from pathlib import Path


def write_config(folder: Path, *, experts: int) -> str:
    """A tiny Qwen3 MoE model or, with no experts, a dense one."""
    config = {
        "architectures": ["Qwen3MoeForCausalLM" if experts else "Qwen3ForCausalLM"],
        "model_type": "qwen3_moe" if experts else "qwen3",
        "hidden_size": 128,
        "head_dim": 64,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "num_hidden_layers": 1,
        "max_position_embeddings": 256,
        "torch_dtype": "bfloat16",
    }
    if experts:
        config |= {"num_experts": experts, "num_experts_per_tok": 2}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
