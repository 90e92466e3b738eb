"""vLLM's own scheduler, when a prefix's state is still cached and its keys are being made again."""

import pytest

pytestmark = pytest.mark.vllm(">=0.36.0")


def two_requests_at_once():
    """The hits of the requests that each step admits."""
    from tests.proofs.cached_server import BLOCK, FINE, Server

    server, prompt = Server(**FINE), list(range(BLOCK + 1))
    earlier = server.ask(prompt)
    first_keys = server.worker.rows[earlier.request_id].tables[0][0]
    server.scheduler.kv_cache_manager.evict_blocks({first_keys})
    server.steps.clear()
    server.submit(prompt)
    server.submit(prompt)
    server.finish()
    admitted = (step.scheduled_new_reqs for step in server.steps)
    return [[new.num_computed_tokens for new in requests] for requests in admitted if requests]


def hits_by_step(side):
    """Whether our kernels run is read as vLLM is imported, so each side needs a new process."""
    from scripts.harness.engine import run_job

    return run_job(two_requests_at_once, side, None)


def test_a_hit_waits_for_its_keys():
    assert hits_by_step("ours") == [[0], [1088]]


def test_with_stocks_attention_it_does_not():
    assert hits_by_step("stock") == [[0, 1088]]
