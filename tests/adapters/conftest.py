import pytest


@pytest.fixture(scope="module", params=["bf16", "fp8"])
def decoder(request, tmp_path_factory):
    """vLLM's own CUDA decoder layer, small, with weights on the CPU and our kernels emulated."""
    from scripts.harness import host
    from tests.adapters.layers import decoder_layer

    if host.device() != "cpu":
        pytest.skip("with a GPU, test_whole_model.py runs the adapters on it")
    with decoder_layer(tmp_path_factory.mktemp("model"), request.param == "fp8") as built:
        yield built
