"""Answers the same prompts with the head start and without, on a small engine of its own."""

import contextlib
import os
import random
import tempfile
from pathlib import Path

import torch

from scripts.harness.engine import start_engine
from scripts.harness.whole_model import write_model
from tests.serving.prefix_job import ANSWER, NARROW, ON_A_CPU, VOCABULARY, ask_engine

_TOWER = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 1}
_SHALLOW = {"layer_types": ["linear_attention", "linear_attention", "full_attention"]}
_FEW_HEADS = {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
# With drafts, 8 keeps a short prompt's graph among the batches whose activations stay BF16.
# A cache block has over 1,000 tokens.
_GPU_BATCHES = [8, 2048]
_EMULATED = {"worker_cls": "tests.adapters.emulating_worker.Worker", "skip_mm_profiling": True}


def with_and_without(drafts, has_tower, has_ring, on_gpu):
    """For each prompt: the tokens that hit, whether it had a head start, and whether it agrees."""
    with small_engine(drafts, has_tower, has_ring, on_gpu) as engine:
        return _compare(engine, on_gpu)


@contextlib.contextmanager
def small_engine(drafts, has_tower, has_ring, on_gpu, requests=2):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # The runner is then within reach.
    sizes = {"num_experts": 8} if on_gpu else NARROW | _FEW_HEADS
    with tempfile.TemporaryDirectory() as folder:
        engine = start_engine(
            str(write_model(Path(folder), on_gpu, 3, VOCABULARY, _TOWER, **sizes, **_SHALLOW)),
            [1, 4, 32, 64, 512] + _GPU_BATCHES * on_gpu,
            drafts,
            load_format="dummy",
            language_model_only=not has_tower,
            skip_tokenizer_init=False,
            limit_mm_per_prompt={"image": {"count": 1, "width": 448, "height": 448}, "video": 0},
            max_model_len=4096,
            max_num_seqs=requests,
            max_num_batched_tokens=4096,
            max_logprobs=VOCABULARY,
            enable_prefix_caching=True,
            use_replayssm=has_ring,
            kv_cache_memory_bytes=2**29 if on_gpu else 2**26,
            gpu_memory_utilization=0.01,
            **({} if on_gpu else ON_A_CPU | _EMULATED),
        )
        engine.collective_rpc("refill_weights")
        yield engine.llm_engine


def prompts(block):
    draw = random.Random(0)

    def text(length):
        return draw.choices(range(VOCABULARY // 2), k=length)

    prompt, document = text(64 + 3), text(block + 2)
    return {
        "cold": prompt,
        "repeat": prompt,
        "next turn, into another block": prompt + [0] * ANSWER + text(block),
        "two checkpoints": document + text(70),
        "from a whole block": document + text(2),
        "preempted": text(5),
        "one token": text(1),
    }


def _compare(engine, on_gpu):
    from vllm_graft.adapters import head_start

    runner = engine.model_executor.driver_worker.worker.model_runner
    head_start.bind(runner)  # On a GPU, this takes the whole graphs away.
    ours, launched = runner.graft_lone_prompt, []
    launch = ours.launch
    ours.launch = lambda step: launched.append(launch(step)) or launched[-1]
    block, cases = engine.vllm_config.cache_config.block_size, {}
    for name, prompt in prompts(block).items():
        answers = []
        for salt, runner.graft_lone_prompt in (("with", ours), ("without", None)):
            answers.append(ask_engine(engine, name + salt, prompt, salt, name == "preempted"))
        (hit, scores), (stock_hit, stock_scores) = answers
        cases[name] = {
            "hit": hit,
            "head starts": sum(output is not None for output in launched),
            "agrees": hit == stock_hit and torch.equal(scores, stock_scores),
            "spread": float(scores.std()),
        }
        launched.clear()
    return {"block": block, "cases": cases}
