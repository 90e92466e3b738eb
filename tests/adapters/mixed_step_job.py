"""Serves the same overlapping requests from mixed-step graphs and piecewise, on a small engine."""

import random

import torch

from tests.adapters.head_start_job import small_engine
from tests.adapters.whole_prompt_job import record_without_a_graph, score_error
from tests.serving.prefix_job import VOCABULARY, forced_zeros, scores_of

_CPU_SIZES = (48, 96)  # Both lie beyond the nearest piecewise size of some step below.


def whole_and_piecewise(drafts, has_tower, has_ring, on_gpu):
    """For each case: the tokens that hit, the graphs that ran, and how far the scores differ."""
    with small_engine(drafts, has_tower, has_ring, on_gpu, requests=6) as engine:
        runner = engine.model_executor.driver_worker.worker.model_runner
        if not on_gpu:
            _bind_without_graphs(runner)
        ours, asked = runner.cudagraph_manager.graft_mixed_step, _arrivals(on_gpu)
        cases = {name: _compare(engine, runner, ours, name, asked[name]) for name in asked}
        (_, prompt), *_ = asked["a prompt joins"]
        _, (one, other) = _serve(engine, "both", "both", [(0, prompt), (0, prompt[::-1])])
        return {"cases": cases, "another prompt": score_error(one, other)}


def _arrivals(on_gpu):
    """Each request's prompt, after the step at which it comes."""
    draw = random.Random(0)

    def text(length):
        return draw.choices(range(VOCABULARY // 2), k=length)

    document = text(64 + 3)
    return {
        "a prompt joins": [(0, text(9)), (2, text(5))],
        "with a checkpoint": [(0, text(4)), (0, text(7)), (3, document)],
        "from that checkpoint": [(0, text(5)), (2, document + text(2)), (2, text(6))],
        "too many prompts": [(0, text(4)) for _ in range(5)],
        "a long prompt": [(0, text(4)), (2, text(1500 if on_gpu else 90))],
        "too many tokens": [(0, text(4)), (2, text(2100 if on_gpu else 520))],
    }


def _bind_without_graphs(runner):
    from vllm_graft.adapters import head_start, mixed_step

    head_start.bind(runner)
    steps = mixed_step.MixedStep(runner)
    steps.capture(record_without_a_graph, _CPU_SIZES)
    mixed_step.use(runner, steps)


def _compare(engine, runner, ours, name, arrivals):
    played, answers = [], []
    for rows, graph in ours._graphs.items():
        graph.tape.graphs.append(lambda rows=rows: played.append(rows))
    for side, runner.cudagraph_manager.graft_mixed_step in (("whole", ours), ("stock", None)):
        answers.append(_serve(engine, name + side, side, arrivals))
    for graph in ours._graphs.values():
        graph.tape.graphs.pop()
    (hits, scores), (stock_hits, stock_scores) = answers
    error = max(map(score_error, scores, stock_scores))
    return {"hits": [hits, stock_hits], "graphs": played, "error": error}


def _serve(engine, name, salt, arrivals):
    finished, step = {}, 0
    while len(finished) < len(arrivals):
        for index, (arrival, prompt) in enumerate(arrivals):
            if arrival == step:
                inputs = {"prompt_token_ids": prompt, "cache_salt": salt}
                engine.add_request(f"{name} {index}", inputs, forced_zeros())
        finished |= {output.request_id: output for output in engine.step() if output.finished}
        step += 1
    outputs = [finished[f"{name} {index}"] for index in range(len(arrivals))]
    return sum(each.num_cached_tokens for each in outputs), torch.stack([*map(scores_of, outputs)])
