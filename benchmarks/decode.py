"""The time of a decode step of the whole 40-layer model, with random weights."""

import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import geometry
from benchmarks.engine import start_engine

_PROMPT_TOKENS = 16
_SHORT, _LONG = 16, 144  # Tokens generated. The difference leaves prefill and start-up out.
_TRACED_STEPS = 24
_REPEATS = 3


def measure_decode(is_fp8: bool, batches: list[int], drafts: int, kernels: bool) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        engine = start_engine(
            str(geometry.write_config(Path(folder), is_fp8)),
            batches,
            drafts,
            load_format="dummy",
            max_model_len=512,
            max_num_seqs=max(batches),
            max_num_batched_tokens=2048,
            enable_prefix_caching=False,
            gpu_memory_utilization=0.8 if is_fp8 else 0.96,
        )
        engine.collective_rpc("refill_weights")
        result: dict[str, Any] = {"step_ms": {batch: _step_ms(engine, batch) for batch in batches}}
        engine.collective_rpc("start_kernel_trace")
        _generate(engine, batches[0], _TRACED_STEPS)
        (result["trace"],) = engine.collective_rpc("finish_kernel_trace", args=(_TRACED_STEPS,))
        if kernels:
            (result["kernels"],) = engine.collective_rpc("compare_kernels", args=(batches, True))
        return result


def _step_ms(engine: Any, batch: int) -> float:
    _generate(engine, batch, _SHORT)
    differences = [
        _generate(engine, batch, _LONG) - _generate(engine, batch, _SHORT) for _ in range(_REPEATS)
    ]
    return 1000 * statistics.median(differences) / (_LONG - _SHORT)


def _generate(engine: Any, batch: int, tokens: int) -> float:
    """Returns the seconds taken. Random drafts are all but never accepted: a token is a step."""
    from vllm import SamplingParams

    draw = random.Random(batch)
    prompts = [
        {"prompt_token_ids": draw.sample(range(200_000), _PROMPT_TOKENS)} for _ in range(batch)
    ]
    greedy = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
    start = time.perf_counter()
    outputs = engine.generate(prompts, greedy, use_tqdm=False)
    seconds = time.perf_counter() - start
    generated = [token for output in outputs for token in output.outputs[0].token_ids]
    if len(set(generated)) < len(generated) / 2:
        raise RuntimeError("the output repeats itself, so routing is not varied and times mislead")
    return seconds
