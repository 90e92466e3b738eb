"""A DeepEP back end that cannot run is refused while the engine is configured."""

import importlib.machinery
import sys
import types
import typing

import pytest

from tests.proofs.model_configs import write_config

pytestmark = pytest.mark.vllm

HIGH_THROUGHPUT, LOW_LATENCY = "deepep_high_throughput", "deepep_low_latency"


@pytest.fixture
def configure(monkeypatch, tmp_path):
    """The model has no weights, so whatever this raises comes before they would load."""
    from vllm import EngineArgs

    monkeypatch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda fn: fn())
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.1")
    model = write_config(tmp_path, experts=4)

    def configure(backend, data, tensor, expert_parallel=True):
        by_flag = "all2all_backend" in EngineArgs.__dataclass_fields__
        if not by_flag:
            monkeypatch.setenv("VLLM_ALL2ALL_BACKEND", backend)
        arguments = EngineArgs(
            model,
            skip_tokenizer_init=True,
            data_parallel_size=data,
            tensor_parallel_size=tensor,
            enable_expert_parallel=expert_parallel,
            distributed_executor_backend="mp",
            **({"all2all_backend": backend} if by_flag else {}),
        )
        return arguments.create_engine_config().parallel_config

    # vLLM imports its MoE layers now, while they cannot see the empty deep_ep below.
    configure("allgather_reducescatter", 2, 1)
    return configure


@pytest.fixture
def deep_ep(configure, monkeypatch):
    module = types.ModuleType("deep_ep")
    module.__spec__ = importlib.machinery.ModuleSpec("deep_ep", None)
    monkeypatch.setitem(sys.modules, "deep_ep", module)


@pytest.mark.parametrize("data", [1, 2])
def test_a_missing_deepep_is_named_with_the_option(configure, monkeypatch, data):
    from vllm.config import parallel

    listed = typing.get_args(getattr(parallel, "All2AllBackend", None))
    monkeypatch.setitem(sys.modules, "deep_ep", None)
    for backend in {HIGH_THROUGHPUT, LOW_LATENCY, *(name for name in listed if "deepep" in name)}:
        with pytest.raises(ValueError, match=f"(?i)all2all.backend={backend} needs DeepEP"):
            configure(backend, data, 1)


@pytest.mark.parametrize(
    ("backend", "data", "tensor"),
    [(HIGH_THROUGHPUT, 3, 2), (HIGH_THROUGHPUT, 20, 2), (LOW_LATENCY, 6, 2)],
)
def test_a_size_that_deepep_cannot_run_is_refused(configure, deep_ep, backend, data, tensor):
    reason = rf"cannot run {data * tensor} expert-parallel ranks \(DP {data} x TP {tensor}\)"
    with pytest.raises(ValueError, match=reason):
        configure(backend, data, tensor)


@pytest.mark.parametrize(
    ("backend", "data", "tensor", "expert_parallel"),
    [
        (HIGH_THROUGHPUT, 8, 2, True),
        (HIGH_THROUGHPUT, 1, 1, True),
        (HIGH_THROUGHPUT, 3, 2, False),
        (LOW_LATENCY, 3, 2, True),
        (LOW_LATENCY, 20, 2, True),
    ],
)
def test_other_layouts_are_accepted(configure, deep_ep, backend, data, tensor, expert_parallel):
    assert configure(backend, data, tensor, expert_parallel).data_parallel_size == data
