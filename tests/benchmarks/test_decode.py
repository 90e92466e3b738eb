"""The decode benchmark's method, on a real engine with a tiny model."""

import subprocess
import sys

import pytest

from benchmarks import report

SHRINKING_BATCH = """
import sys
from vllm import LLM
from benchmarks import decode

decode._LONG_CONTEXT = 8
engine = LLM(sys.argv[1], language_model_only=True, enforce_eager=True, max_model_len=256,
             max_num_seqs=3, kv_cache_memory_bytes=2**28, gpu_memory_utilization=0.1)
decode._prompt = lambda draw, tokens: {"prompt_token_ids": draw.choices(range(256), k=tokens)}
seen = []
for context in (4, 8):
    for batch in decode._plateaus(engine, {"context": context}, [1, 3]):
        steps = len(decode._step_times(engine, 2))
        seen.append((batch, engine.llm_engine.get_num_unfinished_requests(), steps))
assert seen == [(1, 1, 2), (3, 3, 2), (3, 3, 2), (1, 1, 2)], seen
assert not engine.llm_engine.has_unfinished_requests()
assert decode._prefill_ms(engine, 4) > 0
"""


@pytest.mark.slow
@pytest.mark.vllm
def test_each_batch_is_timed_with_so_many_requests(tmp_path):
    from scripts.harness.tiny_model import build_tiny_model

    subprocess.run([sys.executable, "-c", SHRINKING_BATCH, build_tiny_model(tmp_path)], check=True)


def test_slower_steps_are_named():
    def runs(*times):
        return [{"context": 16, "routing": "skewed", "step_ms": dict(enumerate(times, 1))}]

    slower = report.slower_steps(runs(10, 10, 10), runs(5, 10.1, 10.3), tolerance=1.02)
    assert slower == ["batch 3, context 16, skewed routing"]
