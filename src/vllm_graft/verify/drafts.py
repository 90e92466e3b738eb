"""Compares the drafts that our draft-head kernel proposes with those of the exact head.

A wrong draft is only rejected, so no log-probability would show it.
"""

import functools
from typing import Any


def start(speculator: Any) -> bool:
    """Keeps a draft of each request and step, with its hidden state, if our kernel is bound."""
    if getattr(speculator, "graft_kernel", None) is None:
        return False
    speculator.graft_proposals = []
    speculator.propose = functools.partial(_propose, speculator)
    return True


def _propose(speculator: Any, batch: Any, *args: Any, **options: Any) -> Any:
    drafts = type(speculator).propose(speculator, batch, *args, **options)
    steps = speculator.num_speculative_steps
    if options["num_speculative_tokens"] == steps:
        # vLLM stores the first draft's hidden state, and each later one's but the last.
        states, tokens = speculator.hidden_states[: batch.num_reqs], drafts[:, max(steps - 2, 0)]
        speculator.graft_proposals.append((states.clone(), tokens.clone()))
    return drafts


def finish(speculator: Any) -> list[int]:
    """The number of drafts that were kept, and of those that are not the exact head's token."""
    proposals, checked, missed = speculator.graft_proposals, 0, 0
    del speculator.propose, speculator.graft_proposals
    for states, tokens in proposals:
        checked += len(tokens)
        missed += int((speculator.model.compute_logits(states).argmax(-1) != tokens).sum())
    return [checked, missed]
