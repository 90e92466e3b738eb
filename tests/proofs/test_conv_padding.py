"""The causal conv on dummy rows: those on the null slot, and those with id -1."""

import pytest

from tests.proofs.padded_batch import PaddedBatch
from tests.proofs.recurrent import Conv, ConvDecode, ConvPrefill, ConvUpdate
from tests.proofs.support import cpu_only, kernel_proof

pytestmark = kernel_proof(">=0.22.1")

kernels = pytest.mark.parametrize(
    ("kernel", "length"), [(ConvDecode, 1), (ConvUpdate, 2), (ConvPrefill, 2)]
)


@kernels
def test_padding_leaves_all_state_alone(kernel, length):
    batch = PaddedBatch(kernel(), length, dummy_slot=-1)
    assert batch.kernel.changed_slots() == {3, 5}


@kernels
@pytest.mark.parametrize("dummy_slot", [0, -1])
def test_padding_gives_zero_output(kernel, length, dummy_slot):
    batch = PaddedBatch(kernel(), length, dummy_slot)
    batch.assert_requests_are_right()
    assert batch.dummy_output.eq(0).all()
    assert batch.kernel.changed_slots() == {3, 5}


class CpuUpdate(Conv):
    def step(self, tokens, starts, slots):
        from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_update

        state = self.state[:, :, : self.TAPS - 1]
        return causal_conv1d_update(tokens, state, self.weight, conv_state_indices=slots[:, 0])


@cpu_only
@pytest.mark.vllm(">0.22.1")
@pytest.mark.parametrize("dummy_slot", [0, -1])
def test_the_cpu_operator_leaves_all_state_alone(dummy_slot):
    batch = PaddedBatch(CpuUpdate(), 1, dummy_slot)
    assert batch.kernel.changed_slots() == {3, 5}
    batch.assert_requests_are_right()
