"""A four-layer Qwen3.5-MoE with random weights, made with no download."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

# The architecture includes a vision tower, which this model keeps only for its shape.
SERVE_ARGUMENTS = ("--language-model-only",)

_VOCABULARY_SIZE = 512
_SPECIAL_TOKENS = (
    "<|endoftext|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
)
# Heads keep the real model's widths, which kernels specialise on. All else is shrunk.
_TEXT_CONFIG = {
    "vocab_size": _VOCABULARY_SIZE,
    "hidden_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 8,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
    "max_position_embeddings": 4096,
    "mamba_ssm_dtype": "float32",
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10_000_000,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}
_VISION_CONFIG = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}


def build_tiny_model(folder: Path, *, seed: int = 0, **text_config: Any) -> Path:
    """Saves a BF16 checkpoint and a byte-level tokenizer. Keywords replace text config fields."""
    tokenizer = byte_tokenizer()
    end, vision_start, vision_end, image, video = tokenizer.convert_tokens_to_ids(_SPECIAL_TOKENS)
    text = _TEXT_CONFIG | {"bos_token_id": end, "eos_token_id": end} | text_config
    config = transformers.Qwen3_5MoeConfig(
        text_config=text,
        vision_config=_VISION_CONFIG | {"out_hidden_size": text["hidden_size"]},
        vision_start_token_id=vision_start,
        vision_end_token_id=vision_end,
        image_token_id=image,
        video_token_id=video,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = transformers.Qwen3_5MoeForConditionalGeneration(config)
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def reference_logprobs(folder: Path, token_ids: Sequence[int]) -> torch.Tensor:
    """What transformers computes in FP32: row i holds the log-probabilities of token i + 1."""
    model = transformers.Qwen3_5MoeForConditionalGeneration.from_pretrained(
        folder, dtype=torch.float32
    )
    with torch.no_grad():
        return model(torch.tensor([token_ids]), use_cache=False).logits[0].log_softmax(-1)


def byte_tokenizer(size: int = _VOCABULARY_SIZE) -> transformers.PreTrainedTokenizerFast:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    # Every id decodes to something: the rest are " 0", " 1" and so on. Ġ is the byte-level space.
    rest = size - len(alphabet) - len(_SPECIAL_TOKENS)
    symbols = [*alphabet, *(f"Ġ{number}" for number in range(rest))]
    vocabulary = {symbol: index for index, symbol in enumerate(symbols)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(list(_SPECIAL_TOKENS))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=_SPECIAL_TOKENS[0]
    )
