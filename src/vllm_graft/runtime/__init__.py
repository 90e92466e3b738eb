"""The part of vllm-graft that runs inside vLLM's processes.

`graft apply` copies this package into the install as `vllm._graft`, where it must work without
`vllm_graft`: its modules use relative imports and, at import, the standard library alone.
"""

from .stock import run_stock

__all__ = ["run_stock"]
