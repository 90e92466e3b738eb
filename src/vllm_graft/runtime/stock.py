"""Lets an override run the module that it replaces."""

import os
from typing import Any

from .identity import SITE, read_verified
from .layout import kept_path


def run_stock(namespace: dict[str, Any]) -> None:
    """Run the stock module's source in an override's namespace: `run_stock(globals())`.

    `__file__` then names the kept stock file, where `inspect` and vLLM's docstring help look for
    the source of its classes. `__spec__.origin` still names the override.
    """
    kept = kept_path(namespace["__spec__"].origin)
    try:
        source = read_verified(os.path.relpath(kept, SITE))
    except FileNotFoundError:
        raise RuntimeError(
            f"{namespace['__name__']} is an override, but its stock file {kept} is missing. "
            "Install overrides with `graft apply`, not by copying them."
        ) from None
    namespace["__file__"] = kept
    exec(compile(source, kept, "exec", dont_inherit=True), namespace)
