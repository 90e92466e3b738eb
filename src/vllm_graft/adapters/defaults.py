"""The settings that we change where our kernels will run and the user has left them unset."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm_graft.adapters import binding, prefix_cache, state_ring
from vllm_graft.adapters.graft import Gone, Symbol, report_default
from vllm_graft.kernels import build
from vllm_graft.kernels.library import Unsupported, require

_QWEN_CONFIG = Symbol(
    "vllm.model_executor.models.config:Qwen3_5ForConditionalGenerationConfig",
    wraps="verify_and_update_config",
)
_READS = (
    Symbol(
        "vllm.config.compilation:CompilationConfig",
        uses="cudagraph_capture_sizes max_cudagraph_capture_size "
        "prefill_cudagraph_capture_token_sizes max_prefill_cudagraph_capture_tokens "
        "decode_cudagraph_capture_request_sizes max_decode_cudagraph_capture_requests",
        since="0.36.0",
    ),
    Symbol("vllm.config.model:ModelConfig", uses="enforce_eager"),
    Symbol("vllm.config.scheduler:SchedulerConfig", uses="max_num_batched_tokens max_num_seqs"),
    Symbol("vllm.config.vllm:VllmConfig", uses="num_speculative_tokens"),
    Symbol("vllm.platforms.interface:Platform", uses="is_device_capability"),
)

_MOST_PROMPT_TOKENS = 8192  # A larger step takes the GPU longer than it takes Python.
_MOST_DECODE_TOKENS = 512  # As in stock.


@dataclass(frozen=True)
class Default:
    """A field in a section of vLLM's configuration. A release that lacks it is left alone.

    `choose` gives our value, or None where the user's settings or stock's default must stand.
    """

    section: str
    field: str
    choose: Callable[[Any], object]
    why: str


def _chooses_graphs(config: Any, own_sizes: str, own_limit: str) -> bool:
    fields = (own_sizes, own_limit, "cudagraph_capture_sizes", "max_cudagraph_capture_size")
    is_unset = all(getattr(config.compilation_config, field) is None for field in fields)
    return is_unset and not config.model_config.enforce_eager


def _prompt_graph_tokens(config: Any) -> int | None:
    if not _chooses_graphs(
        config, "prefill_cudagraph_capture_token_sizes", "max_prefill_cudagraph_capture_tokens"
    ):
        return None
    return min(_MOST_PROMPT_TOKENS, int(config.scheduler_config.max_num_batched_tokens))


def _decode_graph_requests(config: Any) -> int | None:
    if not _chooses_graphs(
        config, "decode_cudagraph_capture_request_sizes", "max_decode_cudagraph_capture_requests"
    ):
        return None
    fitting = _MOST_DECODE_TOKENS // (1 + int(config.num_speculative_tokens))
    return min(fitting, int(config.scheduler_config.max_num_seqs))


DEFAULTS = (
    Default(
        "compilation_config",
        "max_prefill_cudagraph_capture_tokens",
        _prompt_graph_tokens,
        "steps with prompts run from CUDA graphs",
    ),
    Default(
        "compilation_config",
        "max_decode_cudagraph_capture_requests",
        _decode_graph_requests,
        "small decode steps get a graph of their own size",
    ),
    Default(
        "cache_config",
        "use_replayssm",
        state_ring.by_default,
        "few decode steps store a gated-delta state",
    ),
    Default(
        "cache_config",
        "prefix_match_unit",
        prefix_cache.match_unit,
        "a repeated prompt and a next turn hit inside a cache block",
    ),
    Default(
        "cache_config",
        "enable_mamba_shared_prefix_checkpoint",
        prefix_cache.keeps_shared_prefixes,
        "a system prompt hits from its third request on",
    ),
)


def extend(stock: dict[str, Any]) -> None:
    _QWEN_CONFIG.wrap(verify_and_update_config=_update_config)


def _update_config(stock: Callable[[Any], None], config: Any) -> None:
    stock(config)
    try:
        check_machine()
        binding.check_model(config)
    except (Unsupported, Gone):
        return  # The workers say why.
    mode = config.compilation_config.mode  # It is a number only if the user has chosen it.
    if not isinstance(mode, int) or mode == binding.COMPILATION_MODE.value.NONE:
        set_defaults(config)


def check_machine() -> None:
    """Unlike a worker's check, this one must not initialise CUDA."""
    platform = binding.PLATFORM.value
    require(platform.is_cuda() and platform.is_device_capability(90), "there is no Hopper GPU")
    require((build.DEFAULT_FOLDER / build.library_name()).exists(), "the kernels are not compiled")


def set_defaults(config: Any) -> None:
    for default in DEFAULTS:
        section = getattr(config, default.section)
        if hasattr(section, default.field) and (value := default.choose(config)) is not None:
            setattr(section, default.field, value)
            report_default(default.field, value, default.why)
