"""FlashInfer's MonoMoE beside our MoE block, in FP8.

MonoMoE starts from the router's logits and has no shared expert. Ours includes both.
"""

import torch

from scripts.harness import inputs
from scripts.harness.timing import graph_microseconds
from vllm_graft.kernels.moe.launcher import moe

_LAYERS = 8
_TOKENS = (1, 2, 4, 8)


def measure_monomoe() -> dict[int, dict[str, float]]:
    from flashinfer.fused_moe.monomoe import alloc_scratchpad, mono_moe

    device = torch.device("cuda")
    layers = [inputs.moe_weights(device, is_fp8=True) for _ in range(_LAYERS)]
    scratchpad = alloc_scratchpad(device)

    def times(tokens: int) -> dict[str, float]:
        x = inputs.activations(device, tokens, layers[0].up.depth)
        calls = [
            (
                x,
                x @ w.router.values.T,
                w.up.values,
                w.up.scales,
                w.down.values,
                w.down.scales,
                w.top_k,
            )
            for w in layers
        ]
        work = {
            "monomoe_us": lambda: [mono_moe(*call, scratchpad=scratchpad) for call in calls],
            "ours_us": lambda: [moe(x, weights) for weights in layers],
        }
        return {side: graph_microseconds(run) / _LAYERS for side, run in work.items()}

    return {tokens: times(tokens) for tokens in _TOKENS}
