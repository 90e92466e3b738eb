"""What vLLM's graph managers need in order to work in a process that has no model and no peers."""

import contextlib
from types import SimpleNamespace

MAX_REQUESTS = 4


def graph_config(query_length: int):
    """A config that captures full graphs for 1, 2 and 4 requests, each of `query_length` tokens."""
    from vllm.config import CUDAGraphMode, VllmConfig

    config = VllmConfig()
    # Set afterwards, because the CPU platform turns graphs off while a config is built.
    config.scheduler_config.max_num_seqs = MAX_REQUESTS
    requests = [1, 2, MAX_REQUESTS]
    vars(config.compilation_config).update(
        cudagraph_mode=CUDAGraphMode.FULL_DECODE_ONLY,
        cudagraph_capture_sizes=[count * query_length for count in requests],
        max_cudagraph_capture_size=MAX_REQUESTS * query_length,
        decode_cudagraph_capture_request_sizes=requests,
    )
    return config


def run_as_only_rank(monkeypatch) -> None:
    from vllm.v1.worker.gpu import cudagraph_utils

    replacements = {
        "get_pp_group": lambda: SimpleNamespace(is_first_rank=True, is_last_rank=True),
        "is_global_first_rank": lambda: False,
        "graph_capture": lambda *_, **__: contextlib.nullcontext(SimpleNamespace(stream=None)),
        # The global pool would outlive the test's graphs.
        "current_platform": SimpleNamespace(get_global_graph_pool=lambda: None),
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(cudagraph_utils, name, replacement)
