"""Each kernel beside stock's, on the layers of the whole model."""

import tempfile
from pathlib import Path
from typing import Any

from scripts.harness import geometry
from scripts.harness.engine import BLOCK_BYTES, has_comparable_layers, start_engine

MOST_TOKENS = 128


def measure_kernels(is_fp8: bool, batches: list[int]) -> list[dict[str, Any]]:
    """In an engine of its own: beside a sweep's cache, an H100 has no room for the cases."""
    if not has_comparable_layers():
        raise SystemExit("error: --kernels needs the layers of vllm.models.qwen3_5")
    with tempfile.TemporaryDirectory() as folder:
        engine = start_engine(
            str(geometry.write_config(Path(folder), is_fp8)),
            batches=[1],
            drafts=0,
            load_format="dummy",
            max_model_len=512,
            max_num_seqs=1,
            max_num_batched_tokens=512,
            enable_prefix_caching=False,
            kv_cache_memory_bytes=12 * BLOCK_BYTES,
            gpu_memory_utilization=0.01,
        )
        engine.collective_rpc("refill_weights")
        return engine.collective_rpc("compare_kernels", args=(batches, True))[0]
