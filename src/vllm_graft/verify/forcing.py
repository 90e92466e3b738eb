"""Makes stock vLLM decode given tokens: by its trace replay, or by hand where it has none."""

import functools
import itertools
from typing import Any

_KEY = "graft_tokens"


def _has_trace_replay() -> bool:
    from vllm import EngineArgs

    return hasattr(EngineArgs, "enable_trace_replay")


def engine_options() -> dict[str, Any]:
    return {"enable_trace_replay": True} if _has_trace_replay() else {}


def request_options(tokens: list[int]) -> dict[str, Any]:
    if _has_trace_replay():
        return {"trace_decode_token_ids": tokens}
    return {"extra_args": {_KEY: tokens}}


def start(runner: Any) -> None:
    if _has_trace_replay():
        return
    if not hasattr(runner, "_sample"):
        raise RuntimeError("on this release, graft verify needs VLLM_USE_V2_MODEL_RUNNER unset")
    runner._sample = functools.partial(_sample, runner)


def stop(runner: Any) -> None:
    """Forcing costs launches in every step, which would count against stock's speed."""
    if _has_trace_replay():
        runner.sampler.trace_replay_state = None
    else:
        del runner._sample


def _sample(runner: Any, logits: Any, drafts: Any) -> Any:
    """Takes one token for each request, and so rejects any drafts."""
    requests = [runner.requests[name] for name in runner.input_batch.req_ids]
    texts = [(request.sampling_params.extra_args or {}).get(_KEY, []) for request in requests]
    if not all(texts):
        return type(runner)._sample(runner, logits, drafts)
    drafted = drafts.num_draft_tokens if drafts else [0] * len(requests)
    rows = list(itertools.accumulate((1 + count for count in drafted[:-1]), initial=0))
    tokens = []
    lengths = runner.seq_lens[: len(requests)].tolist()
    for request, text, length, count in zip(requests, texts, lengths, drafted, strict=True):
        # vLLM discards what it samples within a prompt, or after a request's last token.
        index = length - count - request.num_prompt_tokens
        tokens.append(text[min(max(index, 0), len(text) - 1)])
    runner.sampler.sample = lambda *_: (runner.seq_lens.new_tensor(tokens), None)
    try:
        return type(runner)._sample(runner, logits[rows], None)
    finally:
        del runner.sampler.sample
