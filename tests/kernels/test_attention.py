import dataclasses

import pytest
import torch

from scripts.harness.attention_inputs import POSITIONS, paged_batch, paged_cache, random_heads
from scripts.harness.inputs import activations, matrix
from tests.kernels.checks import assert_rows_close, captured
from vllm_graft.kernels.attention.launcher import Settings, attend
from vllm_graft.kernels.attention.reference import attend_reference
from vllm_graft.kernels.heads.launcher import HEAD
from vllm_graft.kernels.library import Unsupported
from vllm_graft.kernels.linear.launcher import linear


class Step:
    """Every row of the cache that holds no cached token is NaN."""

    def __init__(self, device, requests, queries=8, keys=1, rows=48, padding=0, by_head=False):
        self.heads = random_heads(device, queries, keys)
        pages = 2 + sum(-(-sum(request) // rows) for request in requests)
        values = paged_cache(device, keys, pages, rows)
        self.batch = paged_batch(values, requests, padding)
        self.cache = torch.full_like(values.contiguous() if by_head else values, torch.nan)
        for table, (cached, _) in zip(self.batch.pages.long(), requests, strict=True):
            tokens = torch.arange(cached, device=device)
            where = table[tokens // rows], slice(None), tokens % rows
            self.cache[where] = values[where]
        count = len(self.batch.slots)
        self.qkv = activations(device, count, self.heads.qkv_width + 64, std=3)[:, :-64]
        self.positions = torch.randint(POSITIONS, (3, count + 5), device=device)[:, :count]

    def run(self, **options):
        return attend(self.qkv, self.positions, self.heads, self.cache, self.batch, **options)

    def check(self, run=None, **options):
        inputs = (self.qkv, self.positions, self.heads, self.cache, self.batch)
        (expected, new_rows), before = attend_reference(*inputs), self.cache.clone()
        out = (run or self.run)(**options)
        # The queries, the new keys, the weights and the output are rounded.
        assert_rows_close(out.view(-1, HEAD), expected.view(-1, HEAD), roundings=3)

        is_kept, rows = self.batch.slots >= 0, self.cache.shape[2]
        where = self.batch.slots[is_kept] // rows, slice(None), self.batch.slots[is_kept] % rows
        before[where] = written = self.cache[where]
        assert_rows_close(written[..., :HEAD], new_rows[is_kept][..., :HEAD])
        assert written[..., HEAD:].double().equal(new_rows[is_kept][..., HEAD:])
        assert self.cache.view(torch.int16).equal(before.view(torch.int16)), "other rows changed"
        return out


@pytest.mark.parametrize("cached", [0, 1, 15, 16, 31, 32, 33, 47, 48, 97])
@pytest.mark.parametrize("new", [1, 4])
def test_every_edge_of_a_tile_and_a_page(device, cached, new):
    Step(device, [(cached, new)]).check()


@pytest.mark.parametrize(
    ("queries", "keys", "new"),
    [(16, 2, 1), (16, 2, 2), (16, 2, 3), (12, 2, 4), (16, 1, 2), (2, 2, 4)],
)
@pytest.mark.parametrize("by_head", [False, True])
def test_other_heads_and_layouts(device, queries, keys, new, by_head):
    Step(device, [(70, new), (20, 1)], queries, keys, rows=16, by_head=by_head).check()


@pytest.mark.parametrize(
    "settings",
    [Settings(), Settings(32, 1), Settings(16, 4), Settings(16, 3, 2, 3), Settings(32, 5, 4)],
    ids=str,
)
@pytest.mark.parametrize("new", [1, 2, 4])
def test_any_settings_serve_uneven_requests(device, settings, new):
    Step(device, [(5, 1), (530, new), (0, new)]).check(settings=settings, read_early=True)


@pytest.mark.parametrize("requests", [1, 5, 9])
def test_more_splits_than_one_round_of_the_combination(device, requests):
    step = Step(device, [(1300, 1)] + [(3, 1)] * (requests - 1), queries=1)
    step.check(settings=Settings(16, 2, blocks=20))


@pytest.mark.parametrize("requests", [32, 33, 70])
def test_a_full_band_of_requests_and_several(device, requests):
    Step(device, [(3 * i % 100, 1 + i % 2) for i in range(requests)], queries=2, keys=2).check()


def test_a_whole_band_may_be_padding(device):
    step = Step(device, [(40, 1)] * 3 + [(0, 0)] * 62 + [(9, 2)] + [(0, 0)] * 31, 2, padding=3)
    assert step.check().any(1).tolist() == [True] * 5 + [False] * 3


def test_text_positions_have_one_axis(device):
    step = Step(device, [(9, 2)])
    step.positions = step.positions[0]
    step.check()


def test_one_key_may_outweigh_all_others_by_far(device):
    step = Step(device, [(200, 1)], queries=1)
    step.cache[step.batch.pages[0, 2], 0, 7, 64:HEAD] = 50 * step.qkv[0, 64:HEAD]
    step.check()


def test_padding_gets_zeros_and_reaches_nothing(device):
    step = Step(device, [(40, 2), (0, 0), (7, 2), (0, 0)], padding=4)
    clean = step.check()
    step.qkv[4:], step.positions[:, 4:] = torch.nan, 2**60
    step.batch.pages[1::2], step.batch.lengths[1::2] = 2**30, 2**30
    assert step.run().equal(clean)
    assert not clean[4:].any()


def test_a_dummy_request_writes_nothing(device):
    step = Step(device, [(0, 4), (20, 4)])
    step.batch.slots[:4] = -1
    step.check()


def test_wild_tables_stay_inside_the_cache(device):
    step = Step(device, [(20, 1), (20, 1)], rows=16)
    expected, before = step.check()[0], step.cache.clone()
    step.batch.lengths[1], step.batch.slots[1] = 2**31 - 1, 2**40
    step.batch.pages[1] = torch.tensor([-5, 2**30, 7])
    assert_rows_close(step.run()[0], expected.double(), roundings=2)
    assert step.cache.view(torch.int16).equal(before.view(torch.int16))


def test_what_does_not_fit_is_refused(device):
    with pytest.raises(Unsupported, match="too many new tokens"):
        Step(device, [(3, 5)]).run()
    with pytest.raises(Unsupported, match="too many new tokens"):
        Step(device, [(3, 3)], queries=16).run()
    with pytest.raises(Unsupported, match="not a multiple of 16"):
        Step(device, [(3, 1)], rows=24).run()
    with pytest.raises(Unsupported, match="1 to 256 requests"):
        Step(device, [(3, 1)] * 257)
    step = Step(device, [(3, 1)])
    with pytest.raises(Unsupported, match="not int32"):
        dataclasses.replace(step.batch, lengths=step.batch.lengths.long())
    with pytest.raises(Unsupported, match="not BF16 rows of a key"):
        attend(step.qkv, step.positions, step.heads, step.cache.half(), step.batch)
    step.heads = random_heads(device, 8, 1, sections=(6, 5, 5))
    with pytest.raises(Unsupported, match="rotate its first 64"):
        step.run()


@pytest.mark.gpu
@pytest.mark.usefixtures("overlapping")
@pytest.mark.parametrize("new", [1, 4])
def test_a_graph_behind_a_projection_follows_the_lengths_and_repeats_its_bits(cuda, new):
    step = Step(cuda, [(40_000, new), (1_200, new), (17, new)], 16, 2, rows=1088)
    weights, x = matrix(cuda, True, step.heads.qkv_width, 2048), activations(cuda, 3 * new, 2048)
    (step.qkv,) = linear(x, weights)
    others = (step.positions, step.heads, step.cache, step.batch)
    step.check()
    graph, out = captured(lambda: attend(linear(x, weights)[0], *others, read_early=True))

    def replay():
        graph.replay()
        return out.clone()

    for lengths in ([40_000, 1_200, 17], [1_088, 1_100, 0]):
        tokens = torch.tensor(lengths, device=cuda)[:, None] + torch.arange(new, device=cuda)
        step.batch.lengths.copy_(tokens[:, -1] + 1)
        step.batch.slots.copy_(
            (step.batch.pages.gather(1, tokens // 1088) * 1088 + tokens % 1088).view(-1)
        )
        x.normal_()
        (step.qkv,) = linear(x, weights)
        first = step.check(replay)
        assert all(replay().equal(first) for _ in range(50))
