"""Runs what lies beneath an extending override: another kit's override, or the stock module.

This module imports nothing of ours. A package other than vLLM gets a copy as `PACKAGE._graft`, so
that importing it neither needs nor imports vLLM.
"""

import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

# The extra dot makes the name one that no import statement can reach.
KEPT_SUFFIX = ".stock.py"


def kept_path(module_path: str, depth: int = 0) -> str:
    """Where an overridden module's stock source is kept or, from depth 1, each override on it."""
    return module_path.removesuffix(".py") + (f".{depth}" if depth else "") + KEPT_SUFFIX


def run_stock(namespace: dict[str, Any]) -> None:
    run_beneath(namespace, lambda path: Path(path).read_bytes())


def run_beneath(namespace: dict[str, Any], read: Callable[[str], bytes]) -> None:
    """`__file__` tells which of a module's overrides is calling, and is left at the stock file."""
    origin = namespace["__spec__"].origin
    overrides = (kept_path(origin, depth) for depth in itertools.count(1))
    layers = [kept_path(origin), *itertools.takewhile(os.path.exists, overrides)]
    caller = namespace.get("__file__")
    kept = layers[layers.index(caller) - 1] if caller in layers else layers[-1]
    try:
        source = read(kept)
    except FileNotFoundError:
        raise RuntimeError(
            f"{namespace['__name__']} is an override, but its stock file {kept} is missing. "
            "Install overrides with `graft apply`, not by copying them."
        ) from None
    namespace["__file__"] = kept
    exec(compile(source, kept, "exec", dont_inherit=True), namespace)
