"""vLLM's sampler, from the logits to the tokens: stock, and with our kernel."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch

from benchmarks.timing import graph_microseconds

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


class Request(NamedTuple):
    parameters: Any
    prompt: Sequence[int] = (1, 2)
    output: Sequence[int] = (3,)
    drafts: Sequence[int] = ()


class Sampling:
    """vLLM's real sampler and verifier, with a step in which these requests decode."""

    def __init__(
        self,
        device: torch.device,
        vocabulary: int,
        requests: Sequence[Request],
        verification: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        from vllm.config import SpeculativeConfig, VllmConfig
        from vllm.v1.worker.gpu.sample.sampler import Sampler
        from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler
        from vllm.v1.worker.gpu.states import RequestState

        count, drafts = len(requests), max(len(each.drafts) for each in requests)
        states = RequestState(count, 1024, 1024, drafts, vocabulary, device)
        self.device, self.verifier = device, None
        self.sampler = Sampler(VllmConfig(), count, vocabulary, device, states, **options)
        if drafts:
            config = SpeculativeConfig(
                method="ngram", num_speculative_tokens=drafts, **verification or {}
            )
            self.verifier = RejectionSampler(self.sampler, config, device)
        slots = []
        for name, (parameters, prompt, output, _) in enumerate(requests):
            tokens = [*prompt, *output]
            states.add_request(str(name), len(prompt), tokens, len(tokens), 100)
            slots.append(states.req_id_to_index[str(name)])
            self.sampler.add_request(slots[-1], parameters)
        states.apply_staged_writes()
        self.sampler.apply_staged_writes()
        self.batch = _batch(device, requests, slots)

    def with_our_kernel(self) -> "Sampling":
        from vllm_graft.adapters import sampler, sampling

        sampling.move_settings(self.sampler, self.device)
        sampler.bind(self.sampler, self.verifier)
        return self

    def __call__(self, logits: torch.Tensor) -> Any:
        return (self.verifier or self.sampler)(logits, self.batch)


def _batch(device: torch.device, requests: Sequence[Request], slots: list[int]) -> Any:
    from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers

    sizes = np.array([1 + len(each.drafts) for each in requests])
    starts = np.array([len(each.prompt) + len(each.output) for each in requests])
    count, rows = len(requests), int(sizes.sum())
    ordinals = np.concatenate([np.arange(size) for size in sizes])
    batch = InputBatch.make_dummy(count, rows, InputBuffers(count, rows, device))
    batch.num_draft_tokens, batch.idx_mapping_np = rows - count, np.array(slots)
    batch.cu_num_logits_np = np.cumsum([0, *sizes], dtype=np.int32)
    batch.logits_indices = torch.arange(rows, device=device)
    for name, values in {
        "idx_mapping": slots,
        "expanded_idx_mapping": np.repeat(slots, sizes),
        "expanded_local_pos": ordinals,
        "cu_num_logits": batch.cu_num_logits_np,
        "input_ids": [token for each in requests for token in (0, *each.drafts)],
        "positions": np.repeat(starts, sizes) + ordinals,
        "seq_lens": starts + sizes,
    }.items():
        setattr(batch, name, getattr(batch, name).new_tensor(values))
    return batch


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
