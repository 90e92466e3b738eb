"""One gated-delta layer's decode step, from its projections to its normed output.

Each launch has requests of its own, whose rings are at every stage between empty and full. A step
is timed alone, and by what it adds to the projections before and after it.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from benchmarks.failures import carry_on, keeps_earlier_rows
from scripts.harness import inputs
from scripts.harness.timing import graph_microseconds
from vllm_graft.kernels.gated_delta.launcher import Decode, Schedule, default_schedule
from vllm_graft.kernels.gated_delta.layer import HEAD, Cache, GatedDeltaWeights, Requests
from vllm_graft.kernels.gated_delta.reference import current_state
from vllm_graft.kernels.linear.launcher import linear
from vllm_graft.kernels.settings import multiprocessors

COLUMNS = {
    "Requests": "{requests}",
    "Ring length": "{length}",
    "Strands": "{strands}",
    "Early": "{early:d}",
    "Alone, us": "{ring_us:.1f}",
    "Between projections": "{between_us:.2f}",
    "Without a ring, alone": "{plain_us:.1f}",
    "And between": "{plain_between_us:.2f}",
    "Stock's ReplaySSM": "{stock_us:.1f}",
    "States read, TB/s": "{terabytes:.2f}",
    "Same bits": "{same}",
    "Difference from no ring": "{plain_difference:.1e}",
    "From stock": "{difference:.1e}",
}
_REQUESTS_TIMED = 120  # So that L2 does not hold their states.
_ACCEPTED = 3  # Tokens a step, with enough drafts.
_HEADS, _HIDDEN = (16, 32), 2048
_PROJECTIONS = 4  # Sets of them, which L2 does not hold either.
_LINEAR_TOKENS = 32  # Past so many, torch's BF16 product stands in for a server's projections.


@keeps_earlier_rows
@torch.inference_mode()
def measure_ring(
    batches: Sequence[int],
    drafts: int,
    lengths: Sequence[int],
    strands: Sequence[int] = (),
    device: str = "cuda",
    sizes: dict[str, int] | None = None,
    with_stock: bool = True,
) -> Iterator[dict[str, Any]]:
    """Without `strands`, the launcher chooses. `sizes` are those of stock's layer."""
    torch.manual_seed(0)
    for length in lengths:
        if with_stock:
            steps = _beside_stock(torch.device(device), batches, drafts, length, sizes or {})
        else:
            steps = _without_stock(torch.device(device), batches, drafts, length)
        for step in steps:
            yield from ({"length": length} | row for row in step.sweep(strands))


class _Step:
    """A batch's launches, each on its own slots of one cache."""

    def __init__(self, weights: GatedDeltaWeights, cache: Cache, requests: int) -> None:
        self.weights, self.cache, self.requests = weights, cache, requests
        self.device, tokens = cache.state.device, cache.step_tokens
        self.accepted = min(_ACCEPTED, tokens)
        integers = functools.partial(torch.tensor, dtype=torch.int32, device=self.device)
        starts = integers(range(0, requests * tokens + 1, tokens))
        drafted = (starts, integers([self.accepted] * requests)) if tokens > 1 else ()
        slots = integers(range(1, len(cache.state))).view(requests, -1)
        self.tables = [Requests(column[:, None].contiguous(), *drafted) for column in slots.T]
        self.qkvz, self.ba = inputs.gated_delta_inputs(weights, requests * tokens)
        self.out = self.qkvz.new_empty((len(self.qkvz), weights.value_heads * HEAD))
        self.x = inputs.activations(self.device, len(self.out), _HIDDEN)
        is_fp8 = len(self.x) <= _LINEAR_TOKENS
        self.projections = [
            (
                inputs.matrix(self.device, is_fp8, self.qkvz.shape[1], _HIDDEN),
                inputs.matrix(self.device, False, self.ba.shape[1], _HIDDEN),
                inputs.matrix(self.device, is_fp8, _HIDDEN, self.out.shape[1]),
            )
            for _ in range(_PROJECTIONS)
        ]
        self.stock_us, self.stock_out = math.nan, torch.full_like(self.out, math.nan)
        _fill(cache, self.accepted)
        parts = (cache.conv, cache.state, *vars(cache.ring).values())
        self._saved = [(part, part.clone()) for part in parts if part is not None]

    def sweep(self, strands: Sequence[int]) -> Iterator[dict[str, Any]]:
        plain, wide = self._without_ring()
        expected = self._result(plain, wide[0]).double()
        bare = self._between(None, wide)
        figures = {
            "requests": self.requests,
            "stock_us": self.stock_us,
            "plain_us": self._alone(plain, wide),
            "plain_between_us": self._between(plain, wide) - bare,
        }
        units = multiprocessors(self.device)
        default = default_schedule(self.weights.value_heads, self.requests, units)
        first = None
        for count, early in itertools.product(strands or [default.strands], (False, True)):
            schedule = Schedule(count, early)
            try:
                self._restore()
                out = self._result(self.cache, self.tables[0], schedule)
                time = self._alone(self.cache, self.tables, schedule)
                between = self._between(self.cache, self.tables, schedule) - bare
            except Exception:
                carry_on()
                continue
            first = out if first is None else first
            yield {
                **figures,
                **schedule._asdict(),
                "ring_us": time,
                "between_us": between,
                "terabytes": self.requests * self.cache.state[0].nbytes / time / 1e6,
                "same": out.equal(first),
                "plain_difference": inputs.relative_error(out, expected),
                "difference": inputs.relative_error(out, self.stock_out.double()),
            }

    def _restore(self) -> None:
        for part, saved in self._saved:
            part.copy_(saved)

    def _without_ring(self) -> tuple[Cache, list[Requests]]:
        """The first launch's requests have the same states there."""
        self._restore()
        tokens, slots = self.cache.step_tokens, len(self.cache.state) - 1
        plain = inputs.gated_delta_cache(self.weights, 1 + slots * tokens, tokens - 1)
        for slot in self.tables[0].slots.flatten().tolist():
            plain.conv[slot] = self.cache.conv[slot]
            plain.state[slot + (self.accepted - 1) * slots] = current_state(self.cache, slot)
        steps = torch.arange(tokens, dtype=torch.int32, device=self.device) * slots
        return plain, [dataclasses.replace(each, slots=each.slots + steps) for each in self.tables]

    def _result(
        self, cache: Cache, table: Requests, schedule: Schedule | None = None
    ) -> torch.Tensor:
        self._launch(self.qkvz, self.ba, cache, table, schedule, early=False)
        return self.out.clone()

    def _alone(
        self, cache: Cache, tables: Sequence[Requests], schedule: Schedule | None = None
    ) -> float:
        def work() -> None:
            for table in tables:
                self._launch(self.qkvz, self.ba, cache, table, schedule)

        return graph_microseconds(work) / len(tables)

    def _between(
        self, cache: Cache | None, tables: Sequence[Requests], schedule: Schedule | None = None
    ) -> float:
        """Without a cache, only the projections run."""

        def work() -> None:
            for table, (into, rider, out_of) in zip(tables, itertools.cycle(self.projections)):
                qkvz, ba = _project(self.x, into, rider)
                if cache:
                    self._launch(qkvz, ba, cache, table, schedule)
                _project(self.out, out_of)

        return graph_microseconds(work) / len(tables)

    def _launch(
        self,
        qkvz: torch.Tensor,
        ba: torch.Tensor,
        cache: Cache,
        table: Requests,
        schedule: Schedule | None,
        early: bool = True,
    ) -> None:
        decode = Decode(qkvz, ba, self.weights, cache, self.out)
        decode.schedule = schedule
        decode.launch(table, len(self.out), read_state_early=early)


def _project(x: torch.Tensor, *matrices: Any) -> list[torch.Tensor]:
    if len(x) <= _LINEAR_TOKENS:
        return linear(x, *matrices)
    return [x @ matrix.values.T for matrix in matrices]


def _slots_for(requests: int) -> int:
    return 1 + requests * max(2, -(-_REQUESTS_TIMED // requests))


def _without_stock(
    device: torch.device, batches: Sequence[int], drafts: int, length: int
) -> Iterator[_Step]:
    weights = inputs.gated_delta_weights(device, *_HEADS)
    for requests in batches:
        cache = inputs.gated_delta_ring_cache(weights, _slots_for(requests), drafts, length)
        yield _Step(weights, cache, requests)


def _beside_stock(
    device: torch.device, batches: Sequence[int], drafts: int, length: int, sizes: dict[str, int]
) -> Iterator[_Step]:
    """On the pages of vLLM's own layer."""
    from scripts.harness.gated_delta_layer import bind_pages, gated_delta_layer
    from vllm_graft.adapters import gated_delta

    options = {"use_replayssm": True, "replayssm_buffer_len": length, "max_num_seqs": max(batches)}
    with gated_delta_layer(device, sizes, drafts, **options) as layer:
        for requests in batches:
            bind_pages(layer, _slots_for(requests))
            step = _Step(gated_delta.weights_of(layer), gated_delta.cache_of(layer), requests)
            try:
                _time_stock(layer, step)
            except Exception:
                carry_on()
            yield step


def _time_stock(layer: Any, step: _Step) -> None:
    """Its launch that plans a step is not timed."""
    from vllm.forward_context import set_forward_context

    from scripts.harness.cases import stock_gated_delta
    from scripts.harness.standalone import Row, gated_delta_batch

    batches, drafts = [], layer.num_spec
    for table in step.tables:
        rows = [Row(slots, 1 + drafts, 9, step.accepted) for slots in table.slots.tolist()]
        batches.append(gated_delta_batch(layer.vllm_config, step.device, rows, drafts=drafts))
    if not drafts:
        layer.kv_cache[-1][:, 0] = layer.kv_cache[-2][:, 0, -1]  # Its counts of rows, from ours.
    qkvz = step.qkvz.clone()  # Stock's conv works in place.

    def stock(batch: Any) -> torch.Tensor:
        with set_forward_context({layer.prefix: batch}, layer.vllm_config):
            return stock_gated_delta(layer, qkvz, step.ba)

    layer._plans_replayssm_decode = True
    step.stock_out, *_ = map(stock, batches)
    layer._plans_replayssm_decode = False
    step.stock_us = graph_microseconds(lambda: list(map(stock, batches))) / len(batches)


def _fill(cache: Cache, accepted: int) -> None:
    """The rows have no decay, which stock and we write alike."""
    assert cache.ring
    cache.conv.normal_()
    for part in (cache.state, cache.ring.updates, cache.ring.keys):
        part.normal_(std=0.1)
    cache.ring.logs.zero_()
    slots = torch.arange(len(cache.state), device=cache.state.device)
    counts = accepted * (1 + slots % (cache.window // accepted))
    if cache.ring.cursors is None:
        cache.ring.logs[..., -1] = counts[:, None]
    else:
        cache.ring.cursors[:, 1] = counts
