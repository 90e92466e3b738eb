"""Decoding over a checkpoint and a ring, against the recurrence that stores every state."""

import dataclasses

import pytest
import torch

from scripts.harness.inputs import (
    gated_delta_inputs,
    gated_delta_ring_cache,
    gated_delta_sequences,
    gated_delta_weights,
    relative_error,
)
from tests.kernels.checks import assert_rows_close, captured
from tests.kernels.test_gated_delta import STATE_ERROR, requests_on
from tests.kernels.test_gated_delta_prefill import DECAYS, assert_outputs_close, integers
from vllm_graft.kernels.gated_delta import launcher
from vllm_graft.kernels.gated_delta.launcher import Schedule, gated_delta_decode
from vllm_graft.kernels.gated_delta.layer import Cache, Checkpoints, Requests
from vllm_graft.kernels.gated_delta.prefill import gated_delta_prefill
from vllm_graft.kernels.gated_delta.reference import (
    current_state,
    gated_delta_prefill_reference,
    gated_delta_reference,
)
from vllm_graft.kernels.library import Unsupported


class Pair:
    """A cache with rings, and an exact one in which each draft's state has a slot of its own."""

    def __init__(self, weights, slots, drafts=0, length=16):
        self.weights, self.drafts, self.device = weights, drafts, weights.conv.device
        self.cache = gated_delta_ring_cache(weights, slots, drafts, length)
        self.exact = Cache(
            self.cache.conv.clone(), self.cache.state.double().repeat(1 + drafts, 1, 1, 1)
        )
        self.accepted = [1] * slots

    def exact_slots(self, slot):
        return [(slot > 0) * (slot + n * len(self.accepted)) for n in range(1 + self.drafts)]

    def step(self, slots, tokens=None, accepted=None, padding=0, decode=gated_delta_decode):
        """Each request has so many tokens, of which so many are then accepted."""
        tokens = tokens or [1] * len(slots)
        starts = [sum(tokens[:count]) for count in range(len(slots) + 1)]
        tables = (starts, [self.accepted[slot] for slot in slots]) if self.drafts else ()
        ours = requests_on(self.device, [[slot] for slot in slots], *tables)
        plain = requests_on(self.device, list(map(self.exact_slots, slots)), *tables)
        inputs = gated_delta_inputs(self.weights, starts[-1] + padding)
        for part in inputs:
            part[starts[-1] :] = torch.nan
        out = decode(*inputs, self.weights, self.cache, ours)
        assert_rows_close(out, gated_delta_reference(*inputs, self.weights, self.exact, plain))
        for slot, count, kept in zip(slots, tokens, accepted or tokens, strict=True):
            if self.drafts and slot > 0 and count:
                self.accept(slot, count, kept)
        return out

    def accept(self, slot, tokens, accepted):
        ring = self.cache.ring
        start, count = ring.cursors[slot].tolist()
        if count + tokens > self.cache.window:
            start, count = (start + count) % ring.logs.shape[-1], 0
        ring.cursors[slot] = integers(self.device, start, count + accepted)
        self.accepted[slot] = accepted

    def check(self):
        assert torch.equal(self.cache.conv, self.exact.conv)
        for slot, accepted in enumerate(self.accepted):
            exact = self.exact.state[self.exact_slots(slot)[accepted - 1]]
            assert relative_error(current_state(self.cache, slot), exact) < STATE_ERROR


def eager(strands):
    return Schedule(strands, early=True)


def use(monkeypatch, schedule):
    monkeypatch.setattr(launcher, "default_schedule", lambda *_: schedule)


def bits(cache):
    parts = (cache.conv, cache.state, *(vars(cache.ring).values() if cache.ring else ()))
    return [part.clone().view(torch.uint8) for part in parts if part is not None]


@pytest.mark.parametrize(("key_heads", "value_heads"), [(1, 1), (2, 4), (1, 3)])
def test_the_state_is_stored_only_when_the_ring_is_full(device, key_heads, value_heads):
    pair, stored = Pair(gated_delta_weights(device, key_heads, value_heads), 3, length=4), []
    for step in range(8):
        before = pair.cache.state[2].clone()
        pair.step([2, 1] if step % 3 else [2])
        pair.check()
        stored.append(not torch.equal(pair.cache.state[2], before))
    assert stored == [False, False, False, True, False, False, True, False]


@pytest.mark.parametrize(("drafts", "length"), [(1, 2), (3, 6), (7, 32)])
def test_rejected_drafts_leave_no_trace_as_the_ring_wraps(device, drafts, length):
    pair, most = Pair(gated_delta_weights(device, 1, 2), 3, drafts, length), 1 + drafts
    for step in range(8):
        tokens = [most, 1 + step % most]
        pair.step([2, 1], tokens, [1 if step == 5 else most, 1 + step * 3 % tokens[1]])
        pair.check()


@pytest.mark.parametrize("drafts", [0, 2])
@pytest.mark.parametrize("schedule", [Schedule(1), Schedule(8), eager(1), eager(8)])
def test_padded_rows_touch_nothing_and_give_zeros(device, monkeypatch, drafts, schedule):
    use(monkeypatch, schedule)
    pair = Pair(gated_delta_weights(device, 1, 2), 4, drafts, length=3)
    tokens = [2, 3, 1, 0, 0] if drafts else None
    before = bits(pair.cache)
    for _ in range(3):
        out = pair.step([0, 2, -1, 3 if drafts else 0, 0], tokens, padding=2)
    assert out.any(1).nonzero().flatten().tolist() == ([2, 3, 4] if drafts else [1])
    assert all(
        torch.equal(x[[0, 1, 3]], y[[0, 1, 3]])
        for x, y in zip(before, bits(pair.cache), strict=True)
    )


@pytest.mark.parametrize("drafts", [0, 3, 7])
def test_the_bits_do_not_depend_on_the_schedule(device, monkeypatch, drafts):
    weights, results = gated_delta_weights(device, 1, 2), []
    for schedule in (*map(Schedule, (1, 2, 4)), *map(eager, (1, 2, 4))):
        use(monkeypatch, schedule)
        torch.manual_seed(1)
        pair = Pair(weights, 4, drafts, length=1 + drafts if drafts else 3)
        tokens = [1 + drafts, 1, 1, drafts] if drafts else None
        outs = [pair.step([3, 0, 1, 2], tokens) for _ in range(3)]
        results.append([*outs, *bits(pair.cache)])
    assert all(all(map(torch.equal, results[0], other)) for other in results[1:])


def test_a_batch_too_large_for_one_strand_gets_more(device, monkeypatch):
    use(monkeypatch, Schedule(1))
    pair = Pair(gated_delta_weights(device, 1, 1), 3)
    pair.step([0] * 63 + [1, 0, 2])
    pair.check()


@pytest.mark.parametrize("drafts", [0, 2])
def test_a_prefill_goes_on_from_the_ring_and_leaves_empty_ones(device, drafts):
    weights = gated_delta_weights(device, 1, 2)
    pair = Pair(weights, 5, drafts, length=4)
    for _ in range(2):
        pair.step([1, 2, 3, 4])
    cache, sequences = pair.cache, gated_delta_sequences(device, [130, 2])
    sequences.resumes[0] = True
    last, earlier = (
        Checkpoints(integers(device, offset, 0), integers(device, slot, 0))
        for offset, slot in ((128, 3), (64, 4))
    )
    sequences = dataclasses.replace(sequences, checkpoints=last, earlier=earlier)
    inputs = gated_delta_inputs(weights, 132)
    out = gated_delta_prefill(*inputs, weights, cache, sequences)
    assert_outputs_close(
        out, gated_delta_prefill_reference(*inputs, weights, pair.exact, sequences)
    )
    if drafts:
        cache.ring.cursors[1:3] = 0
    for slot in range(1, 5):
        assert torch.equal(current_state(cache, slot), cache.state[slot].double())
    assert_rows_close(cache.state.flatten(2), pair.exact.state[:5].flatten(2), 2)


@pytest.mark.slow
@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize("decay", DECAYS)
def test_the_state_does_not_drift(device, decay, drafts):
    weights = gated_delta_weights(device, 1, 1)
    weights.a_log.fill_(DECAYS[decay])
    pair = Pair(weights, 2, drafts)
    for step in range(4096):
        pair.step([1], [1 + drafts], [1 + step % 7 % (1 + drafts)])
    exact = pair.exact.state[pair.exact_slots(1)[pair.accepted[1] - 1]]
    print(f"The state's relative error: {relative_error(current_state(pair.cache, 1), exact):.1e}")
    pair.check()


def test_weak_decay_after_strong_decay_stays_precise(device):
    weights = gated_delta_weights(device, 1, 1)
    pair = Pair(weights, 2)
    for a_log in [12.0] * 4 + [-3.0] * 8:
        weights.a_log.fill_(a_log)
        pair.step([1])
    pair.check()


@pytest.mark.gpu
@pytest.mark.parametrize("drafts", [0, 3, 7])
@pytest.mark.parametrize(("key_heads", "value_heads"), [(16, 32), (4, 8), (16, 48), (16, 64)])
@pytest.mark.parametrize("is_eager", [False, True])
def test_model_shapes(cuda, monkeypatch, is_eager, key_heads, value_heads, drafts):
    if is_eager:
        use(monkeypatch, eager(8))
    pair = Pair(gated_delta_weights(cuda, key_heads, value_heads), 71, drafts, 8 if drafts else 3)
    for count in (5, 70, 33, 70):
        slots = (1 + torch.randperm(70))[:count].tolist()
        pair.step(slots, [1 + drafts] * count, [1 + slot % (1 + drafts) for slot in slots])
    pair.check()


@pytest.mark.gpu
@pytest.mark.usefixtures("overlapping")
def test_a_graph_follows_its_slots(cuda):
    pair = Pair(gated_delta_weights(cuda), 21)
    inputs, table = gated_delta_inputs(pair.weights, 20), requests_on(cuda, [[0]] * 20)
    graph, out = captured(
        lambda: gated_delta_decode(*inputs, pair.weights, pair.cache, table, read_state_early=True)
    )

    def replay(qkvz, ba, weights, cache, requests):
        for target, source in zip((*inputs, table.slots), (qkvz, ba, requests.slots), strict=True):
            target.copy_(source)
        graph.replay()
        return out

    for _ in range(40):
        pair.step(torch.randperm(21)[:20].tolist(), decode=replay)
    pair.check()


def test_bad_arguments_name_their_cause():
    cpu = torch.device("cpu")
    weights = gated_delta_weights(cpu, 1, 2)
    inputs, one = gated_delta_inputs(weights, 2), requests_on(cpu, [[1]])
    cache = gated_delta_ring_cache(weights, 2)
    narrow = dataclasses.replace(cache.ring, keys=cache.ring.keys.bfloat16())
    for bad, requests, cause in (
        (Cache(cache.conv, cache.state, narrow), one, "ring is not FP32"),
        (gated_delta_ring_cache(weights, 2, length=1), one, "window is not 1 to 32"),
        (gated_delta_ring_cache(weights, 2, 3, length=3), one, "window is not 4 to 32"),
        (cache, Requests(one.slots, integers(cpu, 0, 2)), "drafts need the ring's cursors"),
    ):
        with pytest.raises(Unsupported, match=cause):
            gated_delta_decode(*inputs, weights, bad, requests)
