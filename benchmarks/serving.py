"""`vllm bench serve` against a real server of the 40-layer model, with random weights."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from scripts.harness import geometry
from scripts.harness.engine import BLOCK_BYTES, model_flags
from scripts.harness.server import serve
from scripts.harness.tiny_model import byte_tokenizer

INPUT_TOKENS, OUTPUT_TOKENS = 256, 256
_ROUNDS = 4  # Requests for each one in flight.
_FIGURES = ("output_throughput", "median_tpot_ms", "median_ttft_ms")


def measure_serving(is_fp8: bool, batches: list[int], drafts: int) -> dict[str, Any]:
    """The server keeps vLLM's defaults, prefix caching among them, but for its sizes."""
    flags = {
        "load-format": "dummy",
        "worker-cls": "scripts.harness.worker.RefillingWorker",
        "max-model-len": 2 * (INPUT_TOKENS + OUTPUT_TOKENS),
        "max-num-seqs": max(batches),
        "kv-cache-memory-bytes": (max(batches) + 4) * (5 + 3 * drafts) * BLOCK_BYTES,
        "gpu-memory-utilization": 0.01,  # Only vLLM's check for free memory uses it.
    }
    with tempfile.TemporaryDirectory() as scratch:
        model = geometry.write_config(Path(scratch), is_fp8)
        byte_tokenizer(geometry.VOCABULARY).save_pretrained(model)
        arguments = ["--language-model-only", *(f"--{name}={flags[name]}" for name in flags)]
        with serve(model, arguments + model_flags(drafts), log=model / "server.log") as server:
            return {str(batch): bench_serve(server.url, model, batch) for batch in batches}


def bench_serve(
    url: str, model: Path, batch: int, tokens: tuple[int, int] = (INPUT_TOKENS, OUTPUT_TOKENS)
) -> dict[str, float]:
    result, requests = model / f"result-{batch}.json", _ROUNDS * batch
    flags = {
        "base-url": url,
        "model": model,
        "dataset-name": "random",
        "random-input-len": tokens[0],
        "random-output-len": tokens[1],
        "num-prompts": requests,
        "num-warmups": batch,
        "max-concurrency": batch,
        "seed": batch,  # Other prompts for each batch size, so that none is in the prefix cache.
        "result-filename": result,
    }
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "bench", "serve"]
    command += ["--ignore-eos", "--save-result", *(f"--{name}={flags[name]}" for name in flags)]
    subprocess.run(command, check=True)
    figures = json.loads(result.read_text())
    if figures["completed"] != requests:
        raise RuntimeError(f"only {figures['completed']} of {requests} requests completed")
    return {name: figures[name] for name in _FIGURES}
