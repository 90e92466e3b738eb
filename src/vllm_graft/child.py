"""Runs vLLM for a command, in processes of its own."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def vllm_environment(site: Path | None) -> dict[str, str]:
    """This process's, with the vLLM in `site` ahead of the interpreter's own."""
    environment = os.environ | {"VLLM_NO_USAGE_STATS": "1"}
    if site:
        paths = (str(site), os.environ.get("PYTHONPATH"))
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return environment


def python_code(python: str, code: str) -> list[str]:
    """With -m, a vLLM checkout in the current folder would be imported in the install's place."""
    return [python, "-c", f"import sys; del sys.path[0]; {code}"]


@contextlib.contextmanager
def process_group(
    command: list[str], environment: dict[str, str], output: Any
) -> Iterator["subprocess.Popen[bytes]"]:
    """However it ends, no worker stays behind to hold the GPU."""
    with subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
