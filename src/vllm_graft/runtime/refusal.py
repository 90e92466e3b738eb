"""How a process refuses to start."""

import os
import re
import select
import socket
import sys
from contextlib import suppress
from typing import NoReturn

_SPAWN_PIPE = re.compile(r"spawn_main\(.*pipe_handle=(\d+)")


class BrokenInstallError(RuntimeError):
    """What would run is not one whole kit. Not an ImportError, which callers take for "no vLLM"."""


def refuse(reason: str, way_out: str, who: str | None = None) -> NoReturn:
    """`who` is this process's role, once it has one. Until then, vLLM's name for it must do."""
    multiprocessing = sys.modules.get("multiprocessing")
    process = multiprocessing.current_process() if multiprocessing else None
    if getattr(process, "_inheriting", False):
        _release_parent()
    if who is None and process and process.name != "MainProcess":
        who = f"process {process.name}"
    where = f"{who or 'vLLM'} on {socket.gethostname()}"
    raise BrokenInstallError(f"vllm-graft: {where} will not start, because {reason}. {way_out}.")


def _release_parent() -> None:
    """Read the rest of a spawned process's arguments.

    Its parent holds both ends of the pipe, so if they do not fit there it would write for ever.
    """
    if found := _SPAWN_PIPE.search(" ".join(sys.orig_argv)):
        pipe = int(found[1])
        with suppress(OSError):
            while select.select([pipe], [], [], 1)[0] and os.read(pipe, 1 << 16):
                pass
