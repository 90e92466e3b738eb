"""One gated-delta layer's prefill, from its projections to its normed output: stock and ours."""

from collections.abc import Sequence
from typing import Any

import torch

from benchmarks import report
from scripts.harness import inputs
from scripts.harness.timing import graph_microseconds
from vllm_graft.kernels.gated_delta.layer import HEAD, Cache
from vllm_graft.kernels.gated_delta.reference import gated_delta_prefill_reference

LENGTHS = (2048, 8192, 32768)
_TOKENS_TIMED = 16384  # Short prompts take turns, so that L2 does not hold their inputs.


@torch.inference_mode()
def measure_gated_delta_prefill(lengths: Sequence[int] = LENGTHS) -> list[dict[str, Any]]:
    """For one prompt of each length. Stock is FlashInfer where that is installed, else Triton."""
    from vllm.utils.flashinfer import has_flashinfer

    from scripts.harness.gated_delta_layer import gated_delta_layer

    backend = "flashinfer" if has_flashinfer() else "triton"
    torch.manual_seed(0)
    with gated_delta_layer(torch.device("cuda"), {}, gdn_prefill_backend=backend) as layer:
        config = layer.vllm_config
        return [{"stock": backend, **_measure(layer, config, length)} for length in lengths]


def _measure(layer: Any, config: Any, length: int) -> dict[str, float]:
    from vllm.forward_context import set_forward_context

    from scripts.harness.cases import stock_gated_delta
    from scripts.harness.standalone import Row, gated_delta_batch
    from vllm_graft.adapters import gated_delta, gated_delta_prefill

    def ours(layer: Any, qkvz: torch.Tensor, ba: torch.Tensor) -> torch.Tensor:
        out = qkvz.new_empty((length, weights.value_heads * HEAD))
        gated_delta_prefill.mix(layer, qkvz, ba, out)
        return out

    weights, device = gated_delta.weights_of(layer), layer.A_log.device
    prompts = [inputs.gated_delta_inputs(weights, length) for _ in range(0, _TOKENS_TIMED, length)]
    cache = inputs.gated_delta_cache(weights, 2)
    exact = Cache(cache.conv.clone(), cache.state.double())
    sequences = inputs.gated_delta_sequences(device, [length])
    expected = gated_delta_prefill_reference(*prompts[0], weights, exact, sequences)

    layer.kv_cache, figures = (cache.conv, cache.state), {"tokens": length}
    batch = gated_delta_batch(config, device, [Row([1], length)])
    with set_forward_context({layer.prefix: batch}, config):
        for side, core in (("stock", stock_gated_delta), ("ours", ours)):
            cache.state.zero_()
            figures[f"{side}_error"] = inputs.relative_error(core(layer, *prompts[0]), expected)
            figures[f"{side}_state_error"] = inputs.relative_error(cache.state[1], exact.state[1])
            total = graph_microseconds(lambda core=core: [core(layer, *x) for x in prompts])
            figures[f"{side}_us"] = total / len(prompts)
    return figures


def gated_delta_prefill_table(rows: list[dict[str, Any]]) -> str:
    columns = {
        "Tokens": "{tokens}",
        f"Stock ({rows[0]['stock']}), us": "{stock_us:.0f}",
        "Ours, us": "{ours_us:.0f}",
        "Stock's error": "{stock_error:.2e}",
        "Our error": "{ours_error:.2e}",
        "Stock's state error": "{stock_state_error:.2e}",
        "Our state error": "{ours_state_error:.2e}",
    }
    cells = ([cell.format(**row) for cell in columns.values()] for row in rows)
    return report.table(list(columns), cells)
