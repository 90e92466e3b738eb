"""A four-layer model of real width on the GPU, in CUDA graphs, with padded rows."""

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.vllm]


def test_rolled_back_drafts_stay_as_close_to_transformers_as_stocks():
    from scripts.harness.accuracy import measure_accuracy

    errors = measure_accuracy(is_fp8=True, drafts=3)["logprob_error"]
    assert errors["ours"] <= errors["stock"]


@pytest.fixture(scope="module", params=["fp8", "bf16"])
def accuracy(request):
    from scripts.harness.accuracy import measure_accuracy

    return measure_accuracy(request.param == "fp8")


def test_log_probabilities_are_as_close_to_transformers_as_stocks(accuracy):
    print(accuracy)
    assert accuracy["logprob_error"]["ours"] <= accuracy["logprob_error"]["stock"]


def test_no_kernel_is_less_accurate_than_stock(accuracy):
    # Where both sides only round an exact result, a few ties may fall either way.
    assert accuracy["kernels"]
    assert not [
        row for row in accuracy["kernels"] if not row["ours_error"] <= 1.001 * row["stock_error"]
    ]


@pytest.mark.parametrize("drafts", [0, 3])
def test_mixed_batches_and_cached_prefixes_stay_as_close_to_transformers_as_stocks(drafts):
    from scripts.harness.accuracy import measure_accuracy

    result = measure_accuracy(is_fp8=True, drafts=drafts, mixed=True)
    print(result)
    assert any(result["cached_tokens"]["ours"])
    assert result["logprob_error"]["ours"] <= result["logprob_error"]["stock"]
