"""Answers prompts from the prefix cache and without it, on a four-layer engine of its own."""

import itertools
import os
import random
import tempfile
import time
from pathlib import Path

import torch

from scripts.harness import geometry
from scripts.harness.engine import start_engine

VOCABULARY, ANSWER = 512, 6
# A CPU gets narrow layers, and with them blocks of a few hundred tokens.
NARROW = {
    "hidden_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "num_experts_per_tok": 4,
    "num_experts": 4,
}
ON_A_CPU = {
    "enforce_eager": True,
    "prefix_match_unit": 64,
    "enable_mamba_shared_prefix_checkpoint": True,
}


def cached_and_cold(drafts, on_gpu):
    """For each case: the tokens that hit, and the mean difference in log-probabilities."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # The scheduler is then within reach.
    if on_gpu:  # FlashInfer, if installed, keeps these BF16 experts, which `require` would refuse.
        os.environ["VLLM_GRAFT_KERNELS"] = "1"
    # Every expert is chosen, so that no rounding changes a token's route. The weights are BF16,
    # because with FP8 ones a step's size decides whether its activations are quantised.
    sizes = {"num_experts": 8} if on_gpu else NARROW
    with tempfile.TemporaryDirectory() as folder:
        engine = start_engine(
            str(geometry.write_config(Path(folder), False, 4, VOCABULARY, **sizes)),
            [1],
            drafts,
            load_format="dummy",
            max_model_len=4096,
            max_num_seqs=2,
            max_num_batched_tokens=4096,
            max_logprobs=VOCABULARY,
            enable_prefix_caching=True,
            kv_cache_memory_bytes=2**29 if on_gpu else 2**26,
            gpu_memory_utilization=0.01,
            **({} if on_gpu else ON_A_CPU),
        )
        engine.collective_rpc("refill_weights")
        return _compare(engine.llm_engine)


def _compare(engine):
    block, draw = engine.vllm_config.cache_config.block_size, random.Random(0)
    names, cases = map(str, itertools.count()), {}

    def text(length):
        return draw.choices(range(VOCABULARY), k=length)

    def ask(prompt, **options):
        return ask_engine(engine, next(names), prompt, **options)

    def compare(case, prompt, cold_prompt=None, **options):
        hit, cached = ask(prompt, **options)
        _, cold = ask(cold_prompt or prompt, salt=case)
        cases[case] = {"hit": hit, "error": float((cached - cold).abs().mean())}

    prompt = text(2 * 64 + 3)
    ask(prompt)
    compare("repeat", prompt)
    compare("next turn", prompt + [0] * ANSWER + text(3))
    compare("another prefix", prompt, text(128) + prompt[128:])
    compare("preempted", text(64 + 3), preempt=True)

    system = text(64 + 2)
    ask(system + text(70))
    compare("system prompt, second", system + text(block))
    compare("system prompt, third", system + text(2))

    document = text(block + 2)
    ask(document + text(70))
    compare("second question", document + text(2))
    return {"block": block, "cases": cases}


def forced_zeros():
    """With this answer, both sides score the same tokens."""
    from vllm import SamplingParams

    return SamplingParams(
        temperature=0, max_tokens=ANSWER, logprobs=VOCABULARY, logit_bias={0: 100}, detokenize=False
    )


def ask_engine(engine, name, prompt, salt="shared", preempt=False):
    engine.add_request(name, {"prompt_token_ids": prompt, "cache_salt": salt}, forced_zeros())
    scheduler = engine.engine_core.engine_core.scheduler
    while engine.has_unfinished_requests():
        outputs = engine.step()
        if preempt and outputs:
            scheduler._preempt_request(scheduler.running.pop(), time.monotonic())
            preempt = False
    (output,) = outputs
    return output.num_cached_tokens, scores_of(output)


def scores_of(output):
    (answer,) = output.outputs
    assert list(answer.token_ids) == [0] * ANSWER
    scores = [[step[token].logprob for token in range(VOCABULARY)] for step in answer.logprobs]
    return torch.tensor(scores)
