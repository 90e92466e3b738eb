"""A folded norm or choice gives the bits of its own launch."""

from dataclasses import replace

import pytest
import torch

from scripts.harness.inputs import activations, matrix, moe_weights
from vllm_graft.kernels.library import Unsupported
from vllm_graft.kernels.linear.launcher import linear
from vllm_graft.kernels.moe.launcher import moe
from vllm_graft.kernels.norm.launcher import FoldedNorm, add_norm


@pytest.mark.parametrize(
    ("is_fp8", "tokens", "width"), [(True, 1, 5120), (False, 3, 768), (True, 4, 2048)]
)
def test_the_linear_kernel_norms_its_input(device, is_fp8, tokens, width):
    x, residual = activations(device, tokens, width), activations(device, tokens, width, std=20)
    gain = activations(device, width, std=0.3)
    weights = matrix(device, is_fp8, 24, width), matrix(device, False, 3, width)
    norm = FoldedNorm(x, residual, gain, 1e-6)
    products = linear(norm.out, *weights, norm=norm)

    normed = add_norm(x, residual, gain, 1e-6)
    assert torch.equal(norm.out, normed) and torch.equal(norm.sum, residual)
    assert all(map(torch.equal, products, linear(normed, *weights)))


@pytest.mark.parametrize(("is_fp8", "experts"), [(True, 12), (False, 260)])
def test_each_block_chooses_the_experts_of_one_token(device, is_fp8, experts):
    weights = moe_weights(device, is_fp8, hidden=128, width=128, experts=experts, top_k=3)
    x = activations(device, 1, 128)
    assert torch.equal(moe(x, weights, folds_choice=True), moe(x, weights))


def test_a_folded_choice_honours_other_ranks_experts_and_padding(device):
    weights = moe_weights(device, True, hidden=128, width=128, experts=4, top_k=4)
    weights = replace(weights, expert_map=torch.tensor([-1, 3, -1, 0], device=device).int())
    x = activations(device, 1, 128)
    assert torch.equal(moe(x, weights, folds_choice=True), moe(x, weights))
    is_padding = torch.tensor([True], device=device)
    assert not moe(x * torch.nan, weights, is_padding=is_padding, folds_choice=True).any()


def test_bad_arguments_name_their_cause():
    x = activations(torch.device("cpu"), 5, 256)
    with pytest.raises(Unsupported, match="too many tokens"):
        FoldedNorm(x, x, x[0], 1e-6)
    with pytest.raises(Unsupported, match="x is not the folded norm's output"):
        linear(x[:1], matrix(x.device, False, 16, 256), norm=FoldedNorm(x[:1], x[:1], x[0], 1e-6))
