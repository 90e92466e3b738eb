"""Code that has yet to prove itself on a GPU, and so runs only where the operator asks for it."""

import os

VARIABLE = "VLLM_GRAFT_TRIALS"

TRIALS = ("dense-mlp", "large-attention", "model-family", "replay-ranks", "routed-experts")


def chosen() -> frozenset[str]:
    value = os.environ.get(VARIABLE, "")
    names = frozenset(value.replace(",", " ").split())
    if unknown := sorted(names.difference(TRIALS)):
        raise ValueError(
            f"{VARIABLE}={value!r} names {', '.join(unknown)}. The trials are {', '.join(TRIALS)}."
        )
    return names


def is_on(trial: str) -> bool:
    return trial in chosen()
