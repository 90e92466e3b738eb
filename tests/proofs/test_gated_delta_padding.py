"""The recurrent gated-delta kernels on dummy rows, and on tokens that belong to no row."""

import pytest

from tests.proofs.padded_batch import PaddedBatch
from tests.proofs.recurrent import PackedDecode, Recurrent, SigmoidGating
from tests.proofs.support import ints, kernel_proof, starts, torch

pytestmark = kernel_proof()


def check_dummy_rows(kernel, length, dummy_slot):
    batch = PaddedBatch(kernel(), length, dummy_slot)
    batch.assert_requests_are_right()
    assert batch.kernel.changed_slots() == batch.own_slots
    assert batch.dummy_output.eq(0).all()


@pytest.mark.parametrize(("length", "dummy_slot"), [(1, 0), (2, 0), (2, -1)])
@pytest.mark.parametrize("kernel", [SigmoidGating, Recurrent])
def test_padding_gives_zero_output(kernel, length, dummy_slot):
    check_dummy_rows(kernel, length, dummy_slot)


@pytest.mark.parametrize("dummy_slot", [0, -1])
def test_packed_decode_needs_no_change(dummy_slot):
    check_dummy_rows(PackedDecode, 1, dummy_slot)


@pytest.mark.parametrize("kernel", [SigmoidGating, Recurrent])
def test_tokens_past_the_last_row_give_zero_output(kernel):
    kernel = kernel()
    tokens = torch.randn(6, kernel.WIDTH)
    tokens[2:] = torch.nan
    slots = ints([[1, 2], [0, 0], [0, 0]])
    output = kernel.step(tokens, starts([2, 0, 0]), slots, ints([1, 1, 1]))
    expected = kernel.expected(tokens[:2], [1, 2])
    torch.testing.assert_close(output[:2], expected, atol=1e-4, rtol=1e-4)
    assert output[2:].eq(0).all()
