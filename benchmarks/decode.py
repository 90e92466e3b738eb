"""The time of a decode step of the whole 40-layer model, with random weights."""

import itertools
import math
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import geometry
from benchmarks.engine import BLOCK_BYTES, BLOCK_TOKENS, start_engine

_WARM_UP, _WINDOW, _WINDOWS = 16, 64, 3  # In steps.
_SLACK = 4  # A random draft is accepted now and then, which saves its request a step.
_STEPS = _WARM_UP + _WINDOWS * _WINDOW + 1 + _SLACK
_TRACED_STEPS = 24


def measure_decode(
    is_fp8: bool,
    batches: list[int],
    drafts: int = 0,
    context: int = 16,
    skewed: bool = False,
    trace: bool = False,
    kernels: bool = False,
) -> dict[str, Any]:
    chunk = max(context, 512)
    length = context + _STEPS + _head_start(max(batches), context, chunk) + drafts + 1
    blocks = 3 * (1 + drafts) + math.ceil(length / BLOCK_TOKENS)
    with tempfile.TemporaryDirectory() as folder:
        engine = start_engine(
            str(geometry.write_config(Path(folder), is_fp8)),
            batches,
            drafts,
            load_format="dummy",
            max_model_len=max(length, 512),
            max_num_seqs=max(batches),
            max_num_batched_tokens=chunk,
            enable_prefix_caching=False,
            kv_cache_memory_bytes=(max(batches) * blocks + 8) * BLOCK_BYTES,
            gpu_memory_utilization=0.01,  # Only vLLM's check for free memory uses it.
        )
        engine.collective_rpc("refill_weights", args=(skewed,))
        times = {batch: _step_ms(engine, batch, context, chunk) for batch in batches}
        result = {"step_ms": times, "memory_mib": engine.collective_rpc("memory_in_use")[0] / 2**20}
        if trace:
            engine.collective_rpc("start_kernel_trace")
            _step_times(engine, batches[0], context, chunk, _TRACED_STEPS)
            (result["trace"],) = engine.collective_rpc("finish_kernel_trace", args=(_TRACED_STEPS,))
        if kernels:
            (result["kernels"],) = engine.collective_rpc("compare_kernels", args=(batches, True))
        return result


def _step_ms(engine: Any, batch: int, context: int, chunk: int) -> float:
    marks = _step_times(engine, batch, context, chunk, _STEPS)[_WARM_UP::_WINDOW]
    return 1000 * statistics.median(b - a for a, b in itertools.pairwise(marks)) / _WINDOW


def _head_start(batch: int, context: int, chunk: int) -> int:
    """At most so many steps pass between the first request's prompt and the last one's."""
    return 2 * math.ceil(batch * context / chunk)


def _step_times(engine: Any, batch: int, context: int, chunk: int, steps: int) -> list[float]:
    """When each of the last request's tokens reached the client. The others outlast it."""
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    draw, client = random.Random(batch), engine.llm_engine
    client.sleep(level=0)  # Holds the scheduler, so that every run forms the same batches.
    for left in reversed(range(batch)):
        greedy = SamplingParams(
            temperature=0,
            max_tokens=steps + (_head_start(batch, context, chunk) if left else 0),
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY if left else RequestOutputKind.DELTA,
        )
        prompt = {"prompt_token_ids": draw.choices(range(200_000), k=context)}
        client.add_request(str(left), prompt, greedy)
    client.wake_up(["scheduling"])

    times, generated = [], []
    while client.has_unfinished_requests():
        outputs, now = client.step(), time.perf_counter()
        for output in outputs:
            generated += output.outputs[0].token_ids
            if output.request_id == "0":
                times.append(now)
            elif len(times) < steps - _SLACK:
                raise RuntimeError("a request ended early, so the batch was not full throughout")
    if len(set(generated)) < min(len(generated), 20_000) / 2:
        raise RuntimeError("the output repeats itself, so routing is not varied and times mislead")
    return times
