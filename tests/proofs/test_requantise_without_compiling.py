import pytest

pytestmark = pytest.mark.vllm


def block_weights(device, *stack):
    import torch

    torch.manual_seed(0)
    weight = (100 * torch.randn(*stack, 512, 1024, device=device)).clamp(-448, 448)
    scales = torch.rand(*stack, 4, 8, device=device) * 1e-3 + 1e-5
    scales[..., 0, :] = 2.0 ** -torch.arange(6, 14, device=device)  # On the edge of rounding up.
    return weight.to(torch.float8_e4m3fn), scales


def dequantised(weight, scales):
    return weight.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)


def test_a_projection_compiles_nothing():
    import torch
    from vllm.model_executor.layers.quantization.utils import fp8_utils

    weight, scales = block_weights("cpu")
    before = dequantised(weight, scales)
    with torch.compiler.set_stance("fail_on_recompile"):
        fp8_utils.requant_weight_ue8m0_inplace(weight, scales)
    assert torch.equal(scales.log2(), scales.log2().round())
    after = dequantised(weight, scales)
    assert (after - before).norm() < 2**-4 * before.norm()


@pytest.mark.gpu
def test_it_gives_the_bits_that_the_compiled_code_gives():
    import torch
    from vllm.model_executor.layers.quantization.utils import fp8_utils

    stack, stack_scales = block_weights("cuda", 2)
    weight, scales = stack[0].clone(), stack_scales[0].clone()
    fp8_utils.requant_weight_ue8m0_inplace(stack, stack_scales)
    fp8_utils.requant_weight_ue8m0_inplace(weight, scales)
    assert torch.equal(scales, stack_scales[0])
    assert torch.equal(weight.view(torch.uint8), stack[0].view(torch.uint8))
