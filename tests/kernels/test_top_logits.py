import pytest
import torch

from tests.kernels.checks import captured
from tests.kernels.sampling_cases import QWEN, Request, tables
from vllm_graft.kernels.library import Unsupported
from vllm_graft.kernels.linear.launcher import linear
from vllm_graft.kernels.matrix import Matrix
from vllm_graft.kernels.sampling.launcher import sample
from vllm_graft.kernels.sampling.reference import distribution_reference
from vllm_graft.kernels.top_logits.int8_head import Int8Head
from vllm_graft.kernels.top_logits.launcher import Tuning, most_tokens, top_logits
from vllm_graft.kernels.top_logits.reference import bounds_reference, survivors_reference

GREEDY = Request(temperature=0.0)


def weights_of(device, rows=4104, depth=128):
    """The last bucket is partly empty. The logits have a spread of 3, as a trained model's do."""
    return (torch.randn(rows, depth, device=device) * 3 * depth**-0.5).bfloat16()


def states(weights, tokens):
    return torch.randn(tokens, weights.shape[1], device=weights.device).bfloat16()


def bits(logits):
    return logits.nan_to_num(torch.inf, torch.inf, -torch.inf).view(torch.int16)


def check(weights, x, requests, tuning=None):
    """Each kept logit has the linear kernel's bits, and no token's top k is cut. Returns them."""
    head = Matrix(weights)
    step, settings = tables(x.device, len(weights), requests)
    logits = top_logits(x, head, Int8Head(head), step, settings, tuning)
    whole = torch.cat([linear(part, head)[0] for part in x.split(8)])
    is_kept = logits != -torch.inf
    assert torch.equal(bits(logits)[is_kept], bits(whole)[is_kept])

    # At so high a temperature, every token of the top k has a weight.
    flat = settings._replace(
        temperature=settings.temperature * 1e30,
        top_p=torch.ones_like(settings.top_p),
        min_p=torch.zeros_like(settings.min_p),
    )
    for row in range(len(x)):
        is_needed = distribution_reference(whole, step, flat, row) > 0
        assert is_kept[row, is_needed & (whole[row] > -torch.inf)].all()
    drafts = max(len(request.drafts) for request in requests)
    for _ in range(20 if x.is_cuda else 1):
        ours, exact = (sample(each, step, settings, drafts) for each in (logits, whole))
        assert all(map(torch.equal, ours, exact))
        step.positions.add_(7)
    return logits


def kept(logits):
    return int((logits[0] != -torch.inf).sum())


@pytest.mark.parametrize(
    ("tokens", "rows", "depth"),
    [(1, 4104, 128), (5, 2048, 256), (11, 1000, 1152), (16, 4104, 128), (2, 40_000, 128)],
)
def test_it_keeps_the_rows_that_the_reference_does(device, tokens, rows, depth):
    weights = weights_of(device, rows, depth)
    x = states(weights, tokens + 1).repeat(1, 2)[1:, :depth]
    is_kept = check(weights, x, [Request(top_k=5)] * tokens) != -torch.inf
    bounds = bounds_reference(x, Int8Head(Matrix(weights)))
    assert (is_kept == is_kept[0]).all()
    assert survivors_reference(bounds, 5, penalty=-0.1).any(0).le(is_kept[0]).all()
    assert survivors_reference(bounds, 5, penalty=0.1).any(0).ge(is_kept[0]).all()
    assert is_kept[0].sum() < rows / 3


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "depth"), [(1, 2048), (4, 2048), (16, 2048), (16, 5120)])
def test_the_real_shapes(cuda, tokens, depth):
    weights = weights_of(cuda, 248_320, depth)
    logits = check(weights, states(weights, tokens), [Request(**QWEN)] * tokens)
    assert kept(logits) < 2500 * tokens


@pytest.mark.gpu
@pytest.mark.usefixtures("overlapping")
@pytest.mark.parametrize("tokens", [1, 16, 20, 32])
def test_a_graph_between_a_projection_and_the_sampler_follows_its_inputs(cuda, tokens):
    head, before = (Matrix(weights_of(cuda, rows, 2048)) for rows in (40_000, 2048))
    copy, x = Int8Head(head), states(head.values, tokens)
    step, settings = tables(cuda, head.rows, [Request(**QWEN)] * tokens)

    def run(between=lambda: None):
        (hidden,) = linear(x, before)
        between()
        logits = top_logits(hidden, head, copy, step, settings)
        between()
        return logits, sample(logits, step, settings).tokens

    run()
    graph, out = captured(run)
    for _ in range(20):
        x.normal_()
        graph.replay()
        assert all(map(torch.equal, out, run(torch.cuda.synchronize)))


@pytest.mark.parametrize(
    "penalties",
    [{"presence": 2.0}, {"frequency": 2.0}, {"repetition": 1.1}, {"repetition": 1.3, **QWEN}],
)
@pytest.mark.parametrize("shift", [0, -30])
def test_penalties_let_lower_rows_in(device, penalties, shift):
    weights = weights_of(device)
    x = states(weights, 1)
    weights += shift * x / x.square().sum()  # A repetition penalty depends on the common part.
    best = (x.float() @ weights.float().T)[0].topk(60).indices.tolist()
    history = {"prompt": best[30:], "output": best[:30] * 2}
    plain = check(weights, x, [Request(top_k=20, **history)])
    penalised = check(weights, x, [Request(**{"top_k": 20} | penalties, **history)])
    assert kept(plain) < kept(penalised)


def test_earlier_drafts_count_as_output(device):
    weights = weights_of(device)
    x = states(weights, 1)
    drafts = [7, 1000, 2001]
    weights[drafts] = (x.float() * 0.2).bfloat16()  # Far ahead of the others, until penalised.
    request = Request(temperature=0.0, repetition=8.0, drafts=drafts)
    assert kept(check(weights, x.repeat(3, 1), [request._replace(drafts=drafts[:2])])) == 3
    assert kept(check(weights, x.repeat(4, 1), [request])) > 3
    assert kept(check(weights, x.repeat(4, 1), [request._replace(repetition=1.0)])) == 3


def test_a_mixed_batch(device):
    weights = weights_of(device)
    requests = [
        GREEDY._replace(drafts=(1, 2, 3)),
        Request(**QWEN, output=range(0, 4104, 3), drafts=(4, 5, -1)),
        Request(temperature=0.6, top_k=40, min_p=0.05, drafts=(9,)),
        Request(top_k=1, frequency=0.5, output=range(2000)),
    ]
    assert kept(check(weights, states(weights, 11), requests)) < 1000


@pytest.mark.parametrize(("outlier", "share"), [(1, 0.85), (1000, 0.55)])
def test_the_best_row_is_kept_though_all_its_values_are_rounded_down(device, outlier, share):
    """The second best is rounded up, and the two use so large a share of their margins."""
    columns = torch.arange(256, device=device)
    x = torch.where(columns // 16 == 1, outlier, (columns > 0).float())[None].bfloat16()
    # Opposite rows leave the mean at zero, and these give each column a spread of one.
    weights = (1 - columns % 2 * 2.0).repeat(2052, 1)
    weights[0], weights[1] = 8.4375 / 128, torch.where(columns % 16 < 13, 8.5625, 7.5625) / 128
    weights[:2, 0] = 127 / 128
    weights = torch.cat((weights, -weights)).bfloat16()
    lower, upper = (side[0, :2] for side in bounds_reference(x, Int8Head(Matrix(weights))))
    assert share < (lower + upper).diff() / (upper - lower).sum() < 1
    logits = check(weights, x, [GREEDY])
    assert logits[0, 0] > logits[0, 1] and kept(logits) == 2


@pytest.mark.parametrize(
    "request_", [Request(top_p=0.9), Request(top_k=5, presence=-1.0, output=range(0, 520, 2))]
)
def test_every_row_survives_for_a_request_that_may_need_it(device, request_):
    weights = weights_of(device, 520)
    assert kept(check(weights, states(weights, 2), [GREEDY, request_])) == 520


@pytest.mark.parametrize("value", [0.0, torch.nan, torch.inf, 1e30, 1e-30])
def test_a_hidden_state_that_cannot_be_bounded_spoils_no_other(device, value):
    weights = weights_of(device, 520)
    x = states(weights, 2)
    x[1] *= value
    check(weights, x, [Request(top_k=3)] * 2)


def test_rows_that_cannot_be_bounded_always_survive(device):
    weights = weights_of(device)
    weights[5, 3], weights[70, 4], weights[900], weights[901] = torch.nan, -torch.inf, 1e30, 0
    x = states(weights, 1).abs()
    logits = check(weights, x, [Request(top_k=4)])
    assert logits[0, 5].isnan() and logits[0, 900] > 1e30 and kept(logits) < 40


def test_equal_rows_go_to_the_lower_token(device):
    weights = weights_of(device, 1040)
    x = states(weights, 1)
    weights[3::8] = x / 4
    assert kept(check(weights, x, [Request(top_k=3)])) == 130


@pytest.mark.parametrize("tuning", [Tuning(1, 1, 1, 1), Tuning(3, 15, 2, 7), Tuning(8, 15, 30, 30)])
def test_no_tuning_changes_a_bit(device, tuning):
    weights = weights_of(device, depth=256)
    x, requests = states(weights, 3), [Request(**QWEN)] * 3
    assert torch.equal(check(weights, x, requests, tuning), check(weights, x, requests))


@pytest.mark.parametrize("tokens", [17, 32])
def test_a_token_of_a_large_batch_keeps_its_top_k(device, tokens):
    weights = weights_of(device, 520)
    assert kept(check(weights, states(weights, tokens), [GREEDY] * tokens)) < 520 / 2


def test_the_copy_is_refilled_in_place(device):
    head, other = (Matrix(weights_of(device)) for _ in range(2))
    copy = Int8Head(head)
    before = copy.tensors
    copy.refill(other)
    assert all(map(torch.equal, before, Int8Head(other).tensors))


def test_it_refuses_what_it_cannot_take(device):
    head = Matrix(weights_of(device, 64))
    copy, x = Int8Head(head), states(head.values, 33)
    for given, own, vocabulary, count, reason in [
        (x, head, 64, 33, "over 32 tokens"),
        (x[:1].float(), head, 64, 1, "not BF16 rows"),
        (x[:1], Matrix(head.values[:8]), 8, 1, "another shape"),
        (x[:1], head, 128, 1, "rows of the vocabulary"),
        (x[:2], head, 64, 1, "tables"),
    ]:
        with pytest.raises(Unsupported, match=reason):
            top_logits(given, own, copy, *tables(device, vocabulary, [GREEDY] * count))
    assert [most_tokens(depth) for depth in (2048, 5120, 8192)] == [32, 16, 8]
