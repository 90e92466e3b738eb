"""vLLM's sampler, from the logits to the tokens: stock, and with our kernel."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch

from scripts.harness.sampler import Request, Sampling
from scripts.harness.timing import graph_microseconds

VOCABULARY = 248_320
SETTINGS: dict[str, dict[str, Any]] = {
    "Qwen's defaults": {"top_k": 20, "top_p": 0.95, "presence_penalty": 1.5},
    "Greedy": {"temperature": 0.0},
    "Top-p alone": {"temperature": 0.7, "top_p": 0.9},
    "Temperature alone": {"temperature": 0.7},
}
COLUMNS = {
    "Settings": "{settings}",
    "Requests": "{requests}",
    "Stock's draw": "{stock}",
    "Stock, us": "{stock_us:.0f}",
    "Ours, us": "{ours_us:.1f}",
}
_TURNS = 4  # Different logits in one graph. From 32 rows on, L2 does not hold them.


@torch.inference_mode()
def measure_sampling(batches: Sequence[int], drafts: int = 0) -> Iterator[dict[str, Any]]:
    """The logits follow Zipf's law, and each request has put out half of its best 100 tokens."""
    from vllm import SamplingParams

    device = torch.device("cuda")
    torch.manual_seed(0)
    ranked = torch.randperm(VOCABULARY)
    zipf = (20 - 1.5 * (1.0 + ranked.argsort()).log()).to(device)
    history = {"output": ranked[:100:2].tolist(), "drafts": ranked[1 : 1 + drafts].tolist()}
    for (name, settings), count in itertools.product(SETTINGS.items(), batches):
        requests = [Request(SamplingParams(**settings), **history)] * count
        shape = (_TURNS, count * (1 + drafts), VOCABULARY)
        logits = (zipf + torch.randn(shape, device=device)).bfloat16()
        stock, ours = (Sampling(device, VOCABULARY, requests) for _ in range(2))
        is_flashinfer = stock.sampler.use_flashinfer and "top_p" in settings and not drafts
        with _fixed_flashinfer_seed() if is_flashinfer else contextlib.nullcontext():
            stock_us = _microseconds(stock, logits)
        yield {
            "settings": name,
            "requests": count,
            "stock": "FlashInfer" if is_flashinfer else "Triton",
            "stock_us": stock_us,
            "ours_us": _microseconds(ours.with_our_kernel(), logits),
        }


def _microseconds(sampling: Sampling, logits: torch.Tensor) -> float:
    return graph_microseconds(lambda: [sampling(turn) for turn in logits]) / len(logits)


def _fixed_flashinfer_seed() -> contextlib.AbstractContextManager[Any]:
    """It takes one from the host for each call, which a graph cannot."""
    return mock.patch("flashinfer.sampling.get_seed_and_offset", return_value=(1, 0))
