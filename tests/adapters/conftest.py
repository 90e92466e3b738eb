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


@pytest.fixture
def unbound(monkeypatch):
    """A worker that has bound nothing yet, on a CPU that stands in for the GPU."""
    from scripts.harness import host
    from vllm_graft.adapters import binding

    if host.device() != "cpu":
        pytest.skip("with a GPU, whole models run the adapters on it")
    monkeypatch.setattr(binding, "check_machine", lambda: None)
    monkeypatch.setattr(binding, "_matched", set())
    monkeypatch.setattr("vllm._graft.kernels._outcomes", [])
    monkeypatch.setattr("vllm._graft.kernels._claims", [])
    monkeypatch.setenv("VLLM_GRAFT_KERNELS", "1")
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM_E8M0", "0")  # Loading would set it for later tests too.
