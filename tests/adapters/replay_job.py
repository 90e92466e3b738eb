"""Serves the same requests with step replay and without it, in a process of its own."""

import json
import os
import random
import tempfile
from pathlib import Path

from scripts.harness import geometry
from scripts.harness.engine import start_engine
from scripts.harness.tiny_model import byte_tokenizer

VOCABULARY = 8192
SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.95, "presence_penalty": 1.5},
    {"temperature": 1, "min_p": 0.01, "min_tokens": 30, "logit_bias": {7: 3.0}},
]


def with_and_without_replay(drafts, multimodal):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # Both runs then form the same batches.
    with tempfile.TemporaryDirectory() as folder:
        engine = start_engine(
            str(geometry.write_config(Path(folder), True, 4, VOCABULARY, num_experts=16)),
            [1, 4],
            drafts,
            {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2.5},
            load_format="dummy",
            max_model_len=4096,
            max_num_seqs=4,
            max_num_batched_tokens=512,
            enable_prefix_caching=True,
            kv_cache_memory_bytes=2**28,
            gpu_memory_utilization=0.01,
            **(accept_media(folder) if multimodal else {}),
        )
        engine.collective_rpc("refill_weights")
        (replay,) = engine.collective_rpc(lambda worker: worker.model_runner.graft_replay)
        results = {}
        for replay.enabled in (False, True):
            engine.reset_prefix_cache()
            results["with" if replay.enabled else "without"] = serve(engine)
        return results | {"steps_played": replay.steps_played, "still_enabled": replay.enabled}


def accept_media(folder):
    """A server that takes images, as by default, embeds tokens outside the model's graph."""
    byte_tokenizer().save_pretrained(folder)
    for name, kind in (
        ("preprocessor", {"image_processor_type": "Qwen2VLImageProcessor"}),
        ("video_preprocessor", {"video_processor_type": "Qwen3VLVideoProcessor"}),
    ):
        Path(folder, f"{name}_config.json").write_text(json.dumps(kind | {"patch_size": 16}))
    return {
        "skip_tokenizer_init": False,
        "language_model_only": False,
        "enable_mm_embeds": True,
        "limit_mm_per_prompt": {"image": 0, "video": 0},
    }


def serve(engine):
    """Requests end one by one, so rows get padded, and each of them crosses into a new block."""
    from vllm import SamplingParams

    block, draw = engine.llm_engine.vllm_config.cache_config.block_size, random.Random(0)
    prompts = [draw.choices(range(VOCABULARY), k=block - 20 * n) for n in (1, 2, 3)]
    sampling = [
        SamplingParams(
            seed=n, max_tokens=100 * n, logprobs=3, ignore_eos=True, detokenize=False, **options
        )
        for n, options in enumerate(SAMPLINGS, 1)
    ]
    outputs = engine.generate([{"prompt_token_ids": p} for p in prompts], sampling, use_tqdm=False)
    return [
        [[token, step[token].logprob] for token, step in zip(c.token_ids, c.logprobs, strict=True)]
        for c in (output.outputs[0] for output in outputs)
    ]
