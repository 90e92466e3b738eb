"""From a small batch's hidden states to its tokens: by the whole head, and by its 8-bit copy."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from benchmarks import report
from benchmarks.failures import keeps_earlier_rows
from scripts.harness.geometry import VOCABULARY
from scripts.harness.timing import graph_microseconds
from vllm_graft.kernels.library import LaunchError, Unsupported
from vllm_graft.kernels.linear.launcher import linear
from vllm_graft.kernels.matrix import Matrix
from vllm_graft.kernels.sampling.launcher import Settings, Step, sample
from vllm_graft.kernels.top_logits.int8_head import Int8Head
from vllm_graft.kernels.top_logits.launcher import Tuning, top_logits

BATCHES = ((1, 0), (1, 3), (8, 0), (4, 3), (20, 0), (8, 3))  # Requests, and the drafts of each.
_SCANS = (
    *((8, stages, 1) for stages in (2, 3, 4, 6)),
    *((4, stages, blocks) for stages in (4, 8, 12) for blocks in (1, 2, 8)),
    *((2, stages, blocks) for stages in (8, 15) for blocks in (3, 15)),
    (6, 4, 1),
    (6, 8, 1),
    (8, 2, 2),
)
TUNINGS = tuple(
    dict.fromkeys(
        (Tuning(), *(Tuning(*scan) for scan in _SCANS), *(Tuning(rescore_blocks=n) for n in (1, 3)))
    )
)
_COLUMNS = {
    "Requests, drafts": "{requests}, {drafts}",
    "Warps, stages, blocks, rescoring": "{warps}, {stages}, {blocks}, {rescore_blocks}",
    "Whole head, us": "{whole_us:.1f}",
    "8-bit, us": "{ours_us:.1f}",
    "Rows rescored": "{rescored:,.0f}",
    "If all are, us": "{worst_us:.0f}",
    "Exact": "{is_exact}",
}
_TOP_K = 20
_TURNS = 4  # Passes in one graph. L2 holds a tenth of the copy.
_LINEAR_TOKENS = 8  # Beyond that, a server leaves the whole head to torch.

Head = Callable[[torch.Tensor], torch.Tensor]


@keeps_earlier_rows
@torch.inference_mode()
def measure_top_logits(
    batches: Sequence[tuple[int, int]] = BATCHES,
    tunings: Sequence[Tuning] = TUNINGS,
    shape: tuple[int, int] = (VOCABULARY, 2048),
    device: str = "cuda",
) -> Iterator[dict[str, Any]]:
    """With random weights and Qwen's default sampling. Each time includes the sampling kernel."""
    torch.manual_seed(0)
    weights = torch.empty(shape, dtype=torch.bfloat16, device=device)
    head = Matrix(weights.normal_(std=shape[1] ** -0.5))
    copy = Int8Head(head)
    for requests, drafts in batches:
        batch = _Batch(head, requests, drafts)
        whole = {"requests": requests, "drafts": drafts, "whole_us": batch.time(batch.as_served)}
        for tuning in tunings:
            tables = {"step": batch.step, "settings": batch.settings}
            ours = functools.partial(top_logits, head=head, copy=copy, **tables, tuning=tuning)
            try:
                figures = batch.check(ours) | {"ours_us": batch.time(ours)}
                figures["worst_us"] = batch.time(ours, torch.zeros_like(batch.turns[:1]))
            except (LaunchError, Unsupported) as error:
                figures = {"error": str(error)}
            yield whole | vars(tuning) | figures


def tables(rows: Sequence[dict[str, Any]]) -> str:
    timed = [row for row in rows if "error" not in row]
    batches = itertools.groupby(timed, lambda row: (row["requests"], row["drafts"]))
    best = [min(own, key=lambda row: row["ours_us"]) for _, own in batches]
    failures = "".join(f"failed: {row}\n" for row in rows if "error" in row)
    every, fastest = (report.formatted_table(_COLUMNS, each) for each in (timed, best))
    return f"{every}{failures}\nThe fastest for each batch:\n{fastest}"


class _Batch:
    """Each request has put out every 100th token, and half of its best 20."""

    def __init__(self, head: Matrix, requests: int, drafts: int) -> None:
        self._head, self._drafts = head, drafts
        with torch.device(head.values.device):
            rows = torch.arange(requests * (1 + drafts))
            self.turns = torch.randn(_TURNS, len(rows), head.depth).bfloat16()
            self._logits = [self._in_parts(x) for x in self.turns]
            counts = (torch.arange(head.rows) % 100 == 0).int().repeat(requests, 1)
            for logits in self._logits:
                counts.scatter_(1, logits[:: 1 + drafts].topk(_TOP_K).indices[:, ::2], 1)
            ones, slots = torch.ones(requests), torch.arange(requests)
            self.settings = Settings(
                temperature=ones,
                top_k=(_TOP_K * ones).int(),
                top_p=0.95 * ones,
                min_p=0 * ones,
                seeds=slots,
                repetition=ones,
                frequency=0 * ones,
                presence=1.5 * ones,
                prefill_lengths=ones.int(),
                prompt_bits=counts.new_zeros((requests, -(-head.rows // 32))),
                output_counts=counts,
            )
            self.step = Step(
                slots=rows // (1 + drafts),
                ordinals=(rows % (1 + drafts)).int(),
                inputs=rows,
                tokens=self._logits[0].argmax(-1).roll(1).int(),
                positions=rows + 100,
                first_rows=torch.arange(requests + 1).int() * (1 + drafts),
                lengths=(200 * ones).int(),
            )

    def as_served(self, x: torch.Tensor) -> torch.Tensor:
        return linear(x, self._head)[0] if len(x) <= _LINEAR_TOKENS else x @ self._head.values.T

    def check(self, ours: Head) -> dict[str, Any]:
        is_exact, rescored = True, 0
        for x, whole in zip(self.turns, self._logits, strict=True):
            logits = ours(x)
            is_kept = logits != -torch.inf
            is_exact &= torch.equal(logits[is_kept], whole[is_kept])
            is_exact &= bool(is_kept.gather(1, whole.topk(_TOP_K).indices).all())
            is_exact &= torch.equal(self._tokens(logits), self._tokens(whole))
            rescored += int(is_kept[0].sum())
        return {"is_exact": is_exact, "rescored": rescored / len(self.turns)}

    def time(self, head: Head, turns: torch.Tensor | None = None) -> float:
        inputs = self.turns if turns is None else turns
        return graph_microseconds(lambda: [self._tokens(head(x)) for x in inputs]) / len(inputs)

    def _in_parts(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([self.as_served(part) for part in x.split(_LINEAR_TOKENS)])

    def _tokens(self, logits: torch.Tensor) -> torch.Tensor:
        return sample(logits, self.step, self.settings, self._drafts).tokens
