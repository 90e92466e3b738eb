"""A compiled four-layer model of real width on the GPU, in CUDA graphs, with padded rows."""

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.vllm("0.22.1")]


@pytest.mark.parametrize(
    ("is_fp8", "drafts", "mixed"),
    [(True, 0, False), (True, 0, True), (True, 3, True), (False, 0, True)],
    ids=["decode", "mixed", "mixed with drafts", "mixed in BF16"],
)
def test_log_probabilities_are_as_close_to_transformers_as_stocks(is_fp8, drafts, mixed):
    from scripts.harness.accuracy import measure_accuracy

    result = measure_accuracy(is_fp8, drafts, mixed=mixed)
    print(result)
    assert any(result["cached_tokens"]["ours"]) == mixed
    assert result["logprob_error"]["ours"] <= result["logprob_error"]["stock"]
