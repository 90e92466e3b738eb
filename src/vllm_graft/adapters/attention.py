"""Lets FlashAttention choose its own splits in steps with prompts, which it runs outside graphs.

Up to the size of the largest CUDA graph, stock always makes room for 32 splits: 4 GiB for a prompt
of 8,192 tokens. Only decode graphs, which hold attention, need a fixed number.
"""

from collections.abc import Callable
from typing import Any

from vllm_graft.adapters import binding
from vllm_graft.adapters.graft import Symbol

_BUILDER = Symbol(
    "vllm.v1.attention.backends.flash_attn:FlashAttentionMetadataBuilder",
    wraps="__init__",
    uses="build max_cudagraph_size vllm_config",
)
_GRAPH_MODE = Symbol("vllm.config.compilation:CUDAGraphMode", uses="FULL mixed_mode")
_READS = (
    Symbol(
        "vllm.config.compilation:CompilationConfig",
        uses="cudagraph_mode max_decode_cudagraph_capture_requests",
    ),
    Symbol("vllm.config.scheduler:SchedulerConfig", uses="max_num_seqs"),
    Symbol("vllm.config.vllm:VllmConfig", uses="num_speculative_tokens"),
)

_STOCK_LIMIT = 512  # Its largest graph by default. Up to here, steps stay as they are in stock.


def extend(stock: dict[str, Any]) -> None:
    _BUILDER.wrap_on_import(__init__=_init_builder)  # Its module loads only beside a GPU.


def _init_builder(stock: Callable[..., None], builder: Any, *args: Any, **kwargs: Any) -> None:
    stock(builder, *args, **kwargs)
    if binding.has_kernels(builder.vllm_config):
        builder.max_cudagraph_size = most_captured_tokens(builder.vllm_config)


def most_captured_tokens(config: Any) -> int:
    """An upper bound on the tokens of any graph that holds attention."""
    graphs = config.compilation_config
    largest: int = graphs.max_cudagraph_capture_size
    if not largest or graphs.cudagraph_mode.mixed_mode() == _GRAPH_MODE.value.FULL:
        return largest
    verified = graphs.max_decode_cudagraph_capture_requests * (1 + config.num_speculative_tokens)
    drafted = config.scheduler_config.max_num_seqs  # A drafter's graphs go up to every request.
    return min(largest, max(_STOCK_LIMIT, int(verified), int(drafted)))
