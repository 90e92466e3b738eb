"""Has vLLM use a block-FP8 checkpoint's weights as they are stored.

On Hopper, stock rounds each projection a second time as it loads, to scales that are powers of two.
"""

import os
from typing import Any

from vllm_graft.adapters.graft import Symbol, report_default

VARIABLE = "VLLM_USE_DEEP_GEMM_E8M0"

_ROUNDS_SCALES = Symbol("vllm.utils.deep_gemm:is_deep_gemm_e8m0_used")
_SCALE_FORMAT = Symbol("vllm.utils.deep_gemm:DeepGemmQuantScaleFMT", uses="init_oracle_cache")
_READS = (
    Symbol("vllm.envs", uses="VLLM_USE_DEEP_GEMM_E8M0"),
    Symbol("vllm.config.vllm:VllmConfig", uses="quant_config"),
)


def keep_as_stored(config: Any) -> None:
    """Call it in a worker, before its layers are built."""
    if config.quant_config is None or VARIABLE in os.environ:
        return
    rounds_scales, scale_format = _ROUNDS_SCALES.value, _SCALE_FORMAT.value
    os.environ[VARIABLE] = "0"
    # vLLM may have asked already, and remembers both answers.
    rounds_scales.cache_clear()
    scale_format._oracle_cache = None
    scale_format.init_oracle_cache()
    report_default(VARIABLE, 0, "FP8 weights are used as the checkpoint stores them")
