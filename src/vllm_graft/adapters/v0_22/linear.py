"""Our linear kernel, outside the compiled graph: in the decoder's chain, and for the logits."""

from typing import Any

from vllm_graft.adapters.linear import BATCHES, KERNEL, covers, is_meant_for, offer_product
from vllm_graft.kernels.library import require

__all__ = ["BATCHES", "KERNEL", "bind", "covers", "is_meant_for"]


def bind(layer: Any, config: Any) -> None:
    require(config.kernel_config.linear_backend == "auto", "a linear back end was chosen")
    offer_product(layer)
