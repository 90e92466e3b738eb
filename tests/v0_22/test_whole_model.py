"""A compiled four-layer model of real width on the GPU, in CUDA graphs, with padded rows."""

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.vllm("0.22.1")]


@pytest.mark.parametrize("drafts", [0, 3])
def test_log_probabilities_are_as_close_to_transformers_as_stocks(drafts):
    from benchmarks.accuracy import measure_accuracy

    errors = measure_accuracy(is_fp8=True, drafts=drafts)["logprob_error"]
    assert errors["ours"] <= errors["stock"]
