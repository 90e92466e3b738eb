"""From the drafter's hidden states to its tokens, by each kind of head."""

import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from vllm.model_executor.layers.quantization.online.lm_head import quantized_lm_head_copy
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.v1.worker.gpu.sample.greedy_argmax import greedy_argmax

from scripts.harness.geometry import VOCABULARY
from scripts.harness.inputs import activations
from scripts.harness.standalone import engine_config, one_rank
from scripts.harness.timing import graph_microseconds
from vllm_graft.adapters import linear
from vllm_graft.kernels.draft_head.launcher import ScanSettings, best_tokens
from vllm_graft.kernels.draft_head.small_head import SmallHead

COLUMNS = {
    "Requests": "{requests}",
    "Warps, stages, blocks": "{warps}, {stages}, {blocks}",
    "Stock BF16, us": "{stock_us:.0f}",
    "Stock FP8, us": "{fp8_us:.0f}",
    "Our BF16, us": "{bf16_us:.0f}",
    "4-bit, us": "{ours_us:.1f}",
    "4-bit, TB/s": "{rate:.2f}",
    "Stock's tokens": "{same:.1%}",
}
_TURNS = 6  # Passes in one graph. L2 holds a fifth of the smallest head.


def measure_speed(
    batches: Sequence[int],
    settings: Sequence[ScanSettings],
    hidden: int,
    vocabulary: int = VOCABULARY,
    device: str = "cuda",
) -> list[dict[str, Any]]:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        config = engine_config(Path(folder), False, {})
        with one_rank(config, Path(folder)):
            with torch.device(device):
                stock, bound = (
                    ParallelLMHead(vocabulary, hidden, params_dtype=torch.bfloat16) for _ in "ab"
                )
                bound.weight.copy_(stock.weight.normal_(std=hidden**-0.5))
                fp8 = quantized_lm_head_copy(stock, "fp8")
            linear.bind(bound, config)
            return list(_rows({"stock": stock, "fp8": fp8, "bf16": bound}, batches, settings))


def _rows(
    heads: dict[str, Any], batches: Sequence[int], settings: Sequence[ScanSettings]
) -> Iterator[dict[str, Any]]:
    head = linear.matrix_of(heads["stock"])
    small = SmallHead(head)
    for requests in batches:
        turns = activations(head.values.device, _TURNS, requests, head.depth)
        others = {
            f"{name}_us": _microseconds(functools.partial(_by_logits, layer), turns)
            for name, layer in heads.items()
        }
        exact = torch.cat([_by_logits(heads["stock"], x) for x in turns])
        for each in settings:
            ours = functools.partial(best_tokens, head=head, small=small, settings=each)
            time = _microseconds(ours, turns)
            yield {
                "requests": requests,
                **vars(each),
                **others,
                "ours_us": time,
                "rate": small.codes.nbytes / time / 1e6,
                "same": float((torch.cat([ours(x) for x in turns]) == exact).float().mean()),
            }


def _by_logits(layer: Any, x: torch.Tensor) -> torch.Tensor:
    return greedy_argmax(layer.quant_method.apply(layer, x))


def _microseconds(choose: Callable[[torch.Tensor], torch.Tensor], turns: torch.Tensor) -> float:
    return graph_microseconds(lambda: [choose(x) for x in turns]) / len(turns)
