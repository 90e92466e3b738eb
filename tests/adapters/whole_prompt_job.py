"""Answers the same prompts from whole graphs and as stock prepares them, on a small engine."""

from tests.adapters.head_start_job import prompts, small_engine
from tests.serving.prefix_job import ask_engine


def whole_and_piecewise(drafts, has_tower, on_gpu):
    """For each prompt: the tokens that hit, the graphs that ran, and how far the scores differ."""
    with small_engine(drafts, has_tower, True, on_gpu) as engine:
        runner = engine.model_executor.driver_worker.worker.model_runner
        if not on_gpu:
            _bind_without_graphs(runner)
        whole, block = runner.graft_lone_prompt, engine.vllm_config.cache_config.block_size
        asked = prompts(block)
        cases = {name: _compare(engine, runner, whole, name, asked[name]) for name in asked}
        _, scores = ask_engine(engine, "one", asked["cold"], "one")
        _, others = ask_engine(engine, "other", asked["cold"][63::-1] + asked["cold"][64:], "other")
        if on_gpu:
            after = _after_a_failed_capture(runner)
            cases["failed capture"] = _compare(engine, runner, after, "failed", asked["cold"], "2")
        return {"block": block, "cases": cases, "another prefix": score_error(scores, others)}


def record_without_a_graph(rows, call):
    """Each play runs the call that a graph would hold, which knows only what a graph would."""
    from vllm_graft.adapters.tape import Tape

    tape = Tape()
    tape.graphs.append(lambda: setattr(tape, "result", call()))
    return tape


def _bind_without_graphs(runner):
    from vllm_graft.adapters import head_start, whole_prompt

    head_start.bind(runner)
    runner.graft_lone_prompt = whole_prompt.WholePrompt(runner)
    sizes = (16, 80, runner.cache_config.block_size + 16)  # A longer prompt runs piecewise.
    runner.graft_lone_prompt.capture(record_without_a_graph, sizes)


def _after_a_failed_capture(runner):
    from vllm_graft.adapters import head_start, whole_prompt

    def read_on_the_host(model, inputs, output):
        output.sum().item()  # CUDA gives up the capture.

    head_start.bind(runner)
    with runner.model.register_forward_hook(read_on_the_host):
        whole_prompt.bind(runner)
    return runner.graft_lone_prompt


def _compare(engine, runner, ours, name, prompt, salt=""):
    played, answers = [], []
    tapes = {rows: tape for rows, (_, tape) in getattr(ours, "_graphs", {}).items()}
    for rows, tape in tapes.items():
        tape.graphs.append(lambda rows=rows: played.append(rows))
    for side, runner.graft_lone_prompt in (("whole", ours), ("stock", None)):
        answers.append(ask_engine(engine, name + side, prompt, side + salt, name == "preempted"))
    for tape in tapes.values():
        tape.graphs.pop()
    (hit, scores), (stock_hit, stock_scores) = answers
    return {"hits": [hit, stock_hit], "graphs": played, "error": score_error(scores, stock_scores)}


def score_error(scores, others):
    return float((scores - others).abs().mean())
