"""Split-KV Triton attention on a batch of one request and its padding."""

import pytest

from tests.proofs.attention import SplitAttention
from tests.proofs.support import ints, kernel_proof, starts, torch

pytestmark = kernel_proof()

TOKENS, KEYS = 6, 20


@pytest.mark.parametrize(
    "query_lengths",
    [[1] * TOKENS, [1] + [0] * (TOKENS - 1), [1]],
    ids=["rows without keys", "empty rows", "tokens without rows"],
)
def test_padding_gives_zero_output(query_lengths):
    attention = SplitAttention(len(query_lengths), TOKENS)
    query = torch.randn(TOKENS, attention.HEADS, attention.SIZE)
    query[1:] = torch.nan
    key_counts = ints([KEYS] + [0] * (len(query_lengths) - 1))
    output = attention.step(query, starts(query_lengths), key_counts)
    attention.assert_right(output, query, 0, KEYS)
    assert output[1:].eq(0).all()
