"""The causal conv on dummy rows: those on the null slot, and those with id -1."""

from unittest.mock import Mock

import pytest

from tests.proofs.padded_batch import PaddedBatch
from tests.proofs.recurrent import Conv, ConvDecode, ConvPrefill, ConvUpdate, triton_conv
from tests.proofs.support import cpu_only, ints, kernel_proof, torch

pytestmark = kernel_proof()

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


@cpu_only
def test_padding_is_zeroed_only_once_the_kernel_before_has_finished(monkeypatch):
    """Launched early, the update overlaps the kernel that writes its input, which it overwrites."""
    from triton.language.extra import cuda
    from vllm.platforms import current_platform

    kernel, unwritten = ConvDecode(), [torch.randn(2, Conv.WIDTH)]
    x = torch.zeros(2, Conv.WIDTH)
    monkeypatch.setattr(current_platform, "is_arch_support_pdl", lambda: True)
    monkeypatch.setattr(cuda, "gdc_launch_dependents", lambda: None)
    monkeypatch.setattr(cuda, "gdc_wait", lambda: unwritten and x.copy_(unwritten.pop()))
    update = triton_conv().causal_conv1d_update
    output = update(x, kernel.state, kernel.weight, conv_state_indices=ints([0, 3]))
    assert not unwritten
    assert output[0].eq(0).all()


class CpuUpdate(Conv):
    def step(self, tokens, starts, slots):
        from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_update

        state = self.state[:, :, : self.TAPS - 1]
        return causal_conv1d_update(tokens, state, self.weight, conv_state_indices=slots[:, 0])


@cpu_only
@pytest.mark.parametrize("dummy_slot", [0, -1])
def test_the_cpu_operator_leaves_all_state_alone(dummy_slot):
    batch = PaddedBatch(CpuUpdate(), 1, dummy_slot)
    assert batch.kernel.changed_slots() == {3, 5}
    batch.assert_requests_are_right()


@cpu_only
def test_the_avx512_operator_is_given_the_id_that_it_skips(monkeypatch):
    """It raises for any other negative id. A mock stands in, as few machines can run it."""
    from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d

    operators, kernel = Mock(), CpuUpdate()
    monkeypatch.setattr(causal_conv1d, "ops", operators)
    monkeypatch.setattr(causal_conv1d, "_use_cpp_conv", lambda *_: True)
    kernel.step(torch.randn(2, Conv.WIDTH), None, ints([[-1], [3]]))
    given = operators.causal_conv1d_update_cpu.call_args.kwargs
    assert given["conv_state_indices"].tolist() == [given["pad_slot_id"], 3]
