"""What the commands that write to a kit share."""

from __future__ import annotations

import signal
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vllm_graft.authoring import kit_files
from vllm_graft.cli.common import folder_to_write
from vllm_graft.cli.output import Output
from vllm_graft.errors import Problem, UsageError
from vllm_graft.kit import is_kit


@contextmanager
def locked_kit_folder(args: Namespace, output: Output, *, may_create: bool) -> Iterator[Path]:
    """Never the shipped kit, and a new one only where --kit says."""
    root = folder_to_write(args)
    if not is_kit(root) and not (may_create and args.kit):
        hint = "pass --kit DIR" + (
            ", which starts a kit there if it has none" if may_create else ""
        )
        raise UsageError(Problem(f"{root} is not a kit", hint))
    is_new = not root.exists()
    root.mkdir(parents=True, exist_ok=True)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with kit_files.editing(root, output.warn):
            yield root
    finally:
        signal.signal(signal.SIGTERM, previous)
        if is_new:
            with suppress(OSError):
                root.rmdir()
