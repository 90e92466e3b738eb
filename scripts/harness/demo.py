"""`make run` and `make serve`: serves a model, and prints a completion and the kit's status."""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from scripts.harness import host
from scripts.harness.server import SMALL_SERVER, ServerError, serve

HOPPER_MODEL = "Qwen/Qwen3.6-35B-A3B-FP8"
SMALL_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT = "The capital of France is"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--port", type=int, default=0, help="default: any free port")
    parser.add_argument("--stay", action="store_true", help="keep serving until interrupted")
    parser.add_argument("--vllm-arguments", type=shlex.split, default=[], metavar="TEXT")
    options = parser.parse_args()

    host.configure_environment()
    # The server is in a process group of its own, so it is up to this process to stop it.
    for stop_signal in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop_signal, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(prefix="vllm-graft-") as scratch:
            return _run(options, Path(scratch))
    except ServerError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _run(options: argparse.Namespace, scratch: Path) -> int:
    model, arguments = _choose_model(options.model, scratch)
    environment = {}
    if host.device() == "cpu":
        arguments += SMALL_SERVER
    elif model == HOPPER_MODEL:
        environment["VLLM_GRAFT_KERNELS"] = os.environ.get("VLLM_GRAFT_KERNELS", "require")

    descriptor, log = tempfile.mkstemp(prefix="vllm-serve-", suffix=".log")
    os.close(descriptor)
    print(f"==> starting vllm serve {model}; its log is {log}", flush=True)
    started = time.monotonic()
    with serve(
        model,
        [*arguments, *options.vllm_arguments],
        log=Path(log),
        port=options.port,
        environment=environment,
        timeout=float("inf"),  # The first start downloads the weights.
    ) as server:
        print(f"==> ready at {server.url} after {time.monotonic() - started:.0f} s")
        completion = server.complete(PROMPT, max_tokens=16)["text"]
        print(f"\nprompt:     {PROMPT!r}\ncompletion: {completion!r}\n", flush=True)
        status = subprocess.call([sys.executable, "-m", "vllm_graft", "status"])
        if options.stay and status == 0:
            print(f"\n==> serving at {server.url}; Ctrl-C stops it", flush=True)
            raise server.failure(f"exited with status {server.process.wait()}")
        return status


def _choose_model(requested: str, scratch: Path) -> tuple[str, list[str]]:
    """The model, and the arguments that it needs."""
    if requested:
        return requested, []
    if host.device() == "hopper":
        return HOPPER_MODEL, []

    import huggingface_hub

    print(f"==> fetching {SMALL_MODEL} (2.7 GB, once)", flush=True)
    try:
        huggingface_hub.snapshot_download(
            SMALL_MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"]
        )
    except Exception as error:  # The Hub client's errors have no common base.
        from scripts.harness import tiny_model

        print(f"==> {SMALL_MODEL} is not available: {error}")
        print("==> using a tiny Qwen3.5-MoE with RANDOM weights: its completion will be nonsense")
        folder = tiny_model.build_tiny_model(scratch / "tiny-qwen3.5-moe")
        return str(folder), list(tiny_model.SERVE_ARGUMENTS)
    return SMALL_MODEL, []


if __name__ == "__main__":
    sys.exit(main())
