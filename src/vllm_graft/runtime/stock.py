"""Lets an override run the module that it replaces."""

import os
from typing import Any

from .extension import run_beneath
from .identity import SITE, read_verified


def run_stock(namespace: dict[str, Any]) -> None:
    """Run the stock module's source in an override's namespace: `run_stock(globals())`.

    If an earlier kit of the stack extends the module too, this runs that kit's override.
    `__file__` then names the kept stock file, where `inspect` and vLLM's docstring help look for
    the source of its classes. `__spec__.origin` still names the override.
    """
    run_beneath(namespace, lambda path: read_verified(os.path.relpath(path, SITE)))
