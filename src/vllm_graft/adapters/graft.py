"""The runtime, as `graft apply` has copied it into vLLM, with the types of its source."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm_graft.runtime.hooks import around
    from vllm_graft.runtime.kernels import note_launch, report_default, report_ready, report_stock
    from vllm_graft.runtime.seam import Gone, Symbol, require_declared
else:
    from vllm._graft.hooks import around
    from vllm._graft.kernels import note_launch, report_default, report_ready, report_stock
    from vllm._graft.seam import Gone, Symbol, require_declared

__all__ = [
    "Gone",
    "Symbol",
    "around",
    "note_launch",
    "report_default",
    "report_ready",
    "report_stock",
    "require_declared",
]
