import math
import random

import pytest

from vllm_graft.verify.judge import compare, compare_drafts


def noisy(values, size, draw):
    """Heavy-tailed, as when a near-tie sends a token to another expert."""
    return [value + size * draw.gauss(0, 1) * draw.expovariate(1) for value in values]


def sides(our_noise, seed=0):
    draw = random.Random(seed)
    exact = [-draw.expovariate(0.5) for _ in range(1024)]
    return noisy(exact, 0.05, draw), noisy(exact, 0.05, draw), noisy(exact, our_noise, draw)


@pytest.mark.parametrize(("noise", "verdict"), [(0, "agrees"), (0.05, "agrees"), (0.2, "differs")])
def test_the_verdict_follows_stocks_own_noise_whatever_the_draw(noise, verdict):
    assert {compare(*sides(noise, seed)).verdict for seed in range(50)} == {verdict}


def test_a_few_very_wrong_tokens_are_a_difference():
    prompt, stock, ours = sides(0.05)
    ours[::100] = [value - 10 for value in ours[::100]]
    assert compare(prompt, stock, ours).verdict == "differs"


@pytest.mark.parametrize("bad", [math.nan, -math.inf])
def test_a_value_that_is_not_finite_never_agrees(bad):
    prompt, stock, ours = sides(0.05)
    broken = [bad, *ours[1:]]
    assert compare(prompt, stock, broken).verdict == "differs"
    assert compare(prompt, stock, broken).our_gap is None
    assert compare(prompt, broken, ours).verdict == "unknown"


def test_rounding_is_allowed_where_stock_agrees_with_itself_exactly():
    exact = [-1.0] * 100
    assert compare(exact, exact, [-1.0001] * 100).verdict == "agrees"
    assert compare(exact, exact, [-1.01] * 100).verdict == "differs"


@pytest.mark.parametrize(
    ("checked", "missed", "verdict"),
    [(100, 2, "agrees"), (100, 10, "differs"), (100_000, 500, "agrees"), (100_000, 700, "differs")],
)
def test_drafts_may_miss_one_token_in_200_and_what_chance_adds(checked, missed, verdict):
    assert compare_drafts(checked, missed).verdict == verdict
