from types import SimpleNamespace

import pytest

from scripts.harness import host


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """An FP8 backbone, with the settings that it has by default on a GPU."""
    if host.device() != "cpu":
        pytest.skip("with a GPU, test_whole_model.py runs the adapters on it")
    import torch
    from vllm.config import CompilationMode, CUDAGraphMode
    from vllm.model_executor.models import qwen3_5
    from vllm.utils.torch_utils import set_default_torch_dtype

    from scripts.harness import geometry
    from tests.adapters.layers import building, named_back_ends

    with building(tmp_path_factory.mktemp("model"), True, qwen3_5) as config:
        with set_default_torch_dtype(torch.bfloat16), named_back_ends():
            model = qwen3_5.Qwen3_5Model(vllm_config=config, prefix="language_model.model")
        geometry.refill(model)
        config.compilation_config.mode = CompilationMode.VLLM_COMPILE
        config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
        first, last = model.layers[0], model.layers[3]
        yield SimpleNamespace(model=model, config=config, first=first, last=last)


@pytest.fixture
def bind(built, monkeypatch):
    from vllm._graft import kernels

    from vllm_graft.adapters.v0_22 import binding

    monkeypatch.setattr(binding.binding, "check_machine", lambda: None)
    monkeypatch.setattr(kernels, "_outcomes", [])
    monkeypatch.setattr(kernels, "_claims", [])
    monkeypatch.setenv("VLLM_GRAFT_KERNELS", "require")
    monkeypatch.setattr(built.config.compilation_config, "splitting_ops", [])
    for module in built.model.modules():
        if hasattr(module, "gdn_prefill_backend"):
            monkeypatch.setattr(module, "_forward_method", module.forward_cuda)
        vars(module).pop("graft_kernel", None)
        vars(module).pop("graft_chained", None)
    return lambda: binding.bind_model(built.model, built.config)
