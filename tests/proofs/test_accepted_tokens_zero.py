"""Which state a speculative step starts from, for each count of accepted tokens."""

import pytest

from tests.proofs.recurrent import ConvUpdate, Recurrent, SigmoidGating
from tests.proofs.support import ints, kernel_proof, starts, torch

pytestmark = kernel_proof()

kernels = pytest.mark.parametrize("kernel", [SigmoidGating, Recurrent, ConvUpdate])


def check_second_request(kernel, accepted: int, counts_as: int):
    slots = [[1, 2], [3, 4]]
    tokens = torch.randn(4, kernel.WIDTH)
    output = kernel.step(tokens, starts([2, 2]), ints(slots), ints([1, accepted]))
    expected = kernel.expected(tokens[2:], slots[1], counts_as)
    assert output[2:].allclose(expected, atol=1e-4), "it started from another state"


@kernels
def test_zero_accepted_tokens_count_as_one(kernel):
    check_second_request(kernel(), accepted=0, counts_as=1)


@kernels
@pytest.mark.parametrize("accepted", [1, 2])
def test_other_counts_choose_their_own_state(kernel, accepted):
    check_second_request(kernel(), accepted, counts_as=accepted)
