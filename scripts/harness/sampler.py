"""vLLM's real sampler and verifier, in a process that has no engine."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch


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
