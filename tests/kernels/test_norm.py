import pytest

from scripts.harness.inputs import activations
from tests.kernels.checks import assert_rows_close
from vllm_graft.kernels.norm.launcher import add_norm
from vllm_graft.kernels.norm.reference import add_norm_reference


@pytest.mark.parametrize("width", [256, 2048, 5120])
def test_output_and_residual_match_the_reference(device, width):
    x, residual = activations(device, 3, width), activations(device, 3, width, std=20)
    weight = activations(device, width, std=0.3)
    expected, total = add_norm_reference(x, residual, weight, 1e-6)
    assert_rows_close(add_norm(x, residual, weight, 1e-6), expected)
    assert_rows_close(residual, total)
