"""Decodes the same prompts in one large batch and in small ones, in CUDA graphs on a GPU."""

import random
import tempfile
from pathlib import Path

import torch

from scripts.harness import geometry
from scripts.harness.engine import start_engine

_VOCABULARY, _CROWD, _FEW = 1024, 44, 4


def gaps(drafts):
    """How far the last decoded position is from the same text, and from others, read as prompts."""
    from vllm import SamplingParams

    with tempfile.TemporaryDirectory() as folder:
        engine = start_engine(
            str(geometry.write_config(Path(folder), True, 4, _VOCABULARY, num_experts=16)),
            [_FEW, 48],
            drafts,
            load_format="dummy",
            max_model_len=512,
            max_num_seqs=48,
            max_logprobs=_VOCABULARY,
            enable_prefix_caching=False,
            kv_cache_memory_bytes=2**31,
            gpu_memory_utilization=0.01,
        )
        engine.collective_rpc("refill_weights")

        def answer(prompts, tokens):
            options = {"logprobs": _VOCABULARY, "ignore_eos": True, "detokenize": False}
            sampling = SamplingParams(seed=0, max_tokens=tokens, **options)
            outputs = engine.generate([{"prompt_token_ids": p} for p in prompts], sampling)
            texts = [[*o.prompt_token_ids, *o.outputs[0].token_ids[:-1]] for o in outputs]
            steps = (output.outputs[0].logprobs[-1] for output in outputs)
            return texts, torch.tensor([[s[t].logprob for t in range(_VOCABULARY)] for s in steps])

        def gap(prompts, shift=0):
            texts, decoded = answer(prompts, 12)
            return (answer(texts, 1)[1].roll(shift, 0) - decoded).abs().mean(1)

        draw = random.Random(0)
        prompts = [draw.choices(range(_VOCABULARY), k=2 + 5 * n) for n in range(_CROWD)]
        few = torch.cat([gap(prompts[first : first + _FEW]) for first in range(0, _CROWD, _FEW)])
        found = {"crowd": gap(prompts), "few": few, "others": gap(prompts, shift=1)}
        return {name: float(values.mean()) for name, values in found.items()}
