"""The servers that the driver starts, with random weights and a cache too small for the crowd."""

import contextlib
import functools
import json
import os
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.load.driver import Gauges, resident_bytes
from benchmarks.load.traffic import FEW, Load
from scripts.harness.engine import BLOCK_BYTES, model_flags
from scripts.harness.server import Server, serve

TINY_LOAD = Load(requests=100, concurrency=8, max_prompt=320, max_output=8, vocabulary=256)
FULL_LOAD = Load(requests=2500, concurrency=32, max_prompt=4000, max_output=96, vocabulary=200_000)

_DRAFTS = 3
_COMMON = ("--language-model-only", "--skip-tokenizer-init", "--enable-prefix-caching")
# Where a CPU has BF16, oneDNN and torch keep a kernel for each new shape, which looks like a leak.
_NO_SHAPE_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "0", "LRU_CACHE_CAPACITY": "1"}


@contextlib.contextmanager
def tiny_server(folder: Path, *more: str) -> Iterator[tuple[Server, Gauges]]:
    """One narrow layer of each kind, because a CPU interprets the kernels that copy state."""
    from scripts.harness.tiny_model import build_tiny_model

    arguments = [
        *_COMMON,
        *("--enforce-eager", "--max-model-len=384", "--max-num-batched-tokens=256"),
        *("--max-num-seqs=8", "--kv-cache-memory-bytes=268435456", "--gpu-memory-utilization=0.1"),
        "--num-gpu-blocks-override=10",  # A request holds two, or more once it is long.
    ]
    model = build_tiny_model(
        folder / "model",
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        linear_num_key_heads=1,
        linear_num_value_heads=1,
    )
    with _serve(model, [*arguments, *more], folder, **_NO_SHAPE_CACHES) as server:
        yield server, {"host": functools.partial(resident_bytes, server.process.pid)}


@contextlib.contextmanager
def full_server(folder: Path) -> Iterator[tuple[Server, Gauges]]:
    """Qwen3.6-35B-A3B's 40 layers in FP8 with MTP, on our kernels."""
    from scripts.harness import geometry

    model = geometry.write_config(folder / "model", is_fp8=True)
    with _serve(model, full_arguments(), folder, VLLM_GRAFT_KERNELS="require") as server:
        call_worker(server, "refill_weights")
        yield (
            server,
            {
                "host": functools.partial(resident_bytes, server.process.pid),
                "GPU": lambda: int(call_worker(server, "memory_held")),
            },
        )


def full_arguments() -> list[str]:
    graphs = [batch * (1 + _DRAFTS) for batch in sorted((*FEW, 8, 16, 32))]
    settings = {
        "load-format": "dummy",
        "worker-extension-cls": "scripts.harness.worker.Extension",
        "compilation-config": json.dumps({"cudagraph_capture_sizes": graphs}),
        "kernel-config": json.dumps({"enable_jit_warmup": False}),  # The first round warms up.
        "max-model-len": 8192,
        "max-num-batched-tokens": 4096,
        "max-num-seqs": 32,
        # A request holds 13 blocks or more, so about 20 fit.
        "kv-cache-memory-bytes": 300 * BLOCK_BYTES,
        "gpu-memory-utilization": 0.01,  # Only vLLM's check for free memory uses it.
    }
    flags = [f"--{name}={value}" for name, value in settings.items()]
    return [*_COMMON, *model_flags(_DRAFTS), *flags]


def call_worker(server: Server, method: str) -> Any:
    body, headers = json.dumps({"method": method}).encode(), {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{server.url}/collective_rpc", body, headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)["results"][0]


def _serve(
    model: Path, arguments: Sequence[str], folder: Path, **variables: str
) -> contextlib.AbstractContextManager[Server]:
    paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
    variables |= {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "HF_HUB_OFFLINE": "1",
        "VLLM_SERVER_DEV_MODE": "1",  # For /collective_rpc.
    }
    return serve(model, arguments, log=folder / "serve.log", environment=variables)
