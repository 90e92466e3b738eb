"""Loads each expert-parallel rank of a tiny Qwen3-MoE in turn, in this process."""

import contextlib
from pathlib import Path
from unittest.mock import patch

from tests.proofs.support import torch

EXPERTS, HIDDEN, INTERMEDIATE, RANKS = 8, 128, 128, 2


def write_checkpoint(folder: Path) -> dict[str, torch.Tensor]:
    """Returns each expert matrix, stacked over the experts. The file has a tensor for each."""
    import transformers
    from safetensors.torch import load_file

    config = transformers.Qwen3MoeConfig(
        vocab_size=128,
        hidden_size=HIDDEN,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=64,
        num_experts=EXPERTS,
        num_experts_per_tok=2,
        moe_intermediate_size=INTERMEDIATE,
        max_position_embeddings=256,
        norm_topk_prob=True,
        initializer_range=0.1,
    )
    torch.manual_seed(0)
    transformers.Qwen3MoeForCausalLM(config).bfloat16().save_pretrained(folder)
    saved = load_file(folder / "model.safetensors")
    return {
        name: torch.stack(
            [saved[f"model.layers.0.mlp.experts.{i}.{name}_proj.weight"] for i in range(EXPERTS)]
        )
        for name in ("gate", "up", "down")
    }


@contextlib.contextmanager
def loaded_experts(folder: Path, rank: int, **engine_arguments):
    """Yields the layer that holds the rank's experts, as vLLM's loader leaves it.

    Building and loading need no collective, so a world of one can pose as either rank.
    """
    from vllm import EngineArgs, distributed
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.platforms import current_platform
    from vllm.utils.torch_utils import set_default_torch_dtype

    config = EngineArgs(
        str(folder),
        skip_tokenizer_init=True,
        enforce_eager=True,
        enable_expert_parallel=True,
        **engine_arguments,
    ).create_engine_config()
    with set_current_vllm_config(config), contextlib.ExitStack() as stack:
        store = folder / "store"
        store.unlink(missing_ok=True)
        distributed.init_distributed_environment(1, 0, f"file://{store}", 0, "gloo")
        stack.callback(distributed.destroy_distributed_environment)
        stack.callback(distributed.destroy_model_parallel)
        distributed.initialize_model_parallel()
        config.parallel_config.tensor_parallel_size = RANKS
        for group in (distributed.get_tp_group(), distributed.get_ep_group()):
            stack.enter_context(patch.multiple(group, world_size=RANKS, rank_in_group=rank))

        with set_default_torch_dtype(torch.bfloat16), torch.device(current_platform.device_type):
            model = initialize_model(config)
        for parameter in model.parameters():
            parameter.data.fill_(torch.nan)
        get_model_loader(config.load_config).load_weights(model, config.model_config)
        yield next(module for module in model.modules() if hasattr(module, "w13_weight"))
