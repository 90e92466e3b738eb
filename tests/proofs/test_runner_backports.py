"""The model runners. They cannot be built without a GPU, so each test gives a bare one the
parts that the methods under test use."""

from types import SimpleNamespace

import pytest

from tests.proofs.graph_configs import graph_config, run_as_only_rank

pytestmark = pytest.mark.vllm


class Dispatched(Exception):
    """Stops a step once it has chosen its graph."""


def bare(cls, **attributes):
    instance = object.__new__(cls)
    vars(instance).update(attributes)
    return instance


def cache_config(*, recurrent: bool):
    from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroupSpec, MambaSpec

    state = KVCacheGroupSpec(["layer"], MambaSpec(block_size=256, shapes=(), dtypes=()))
    return KVCacheConfig(8, [], [state] if recurrent else [])


def v1_graph_mode(monkeypatch, query: int, computed: list[int], recurrent: bool) -> str:
    import numpy as np
    from vllm.v1.cudagraph_dispatcher import CudagraphDispatcher
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    config = graph_config(query)
    dispatcher = CudagraphDispatcher(config)
    dispatcher.uniform_decode_query_len = query
    dispatcher.initialize_cudagraph_keys(config.compilation_config.cudagraph_mode, query)
    runner = bare(
        GPUModelRunner,
        vllm_config=config,
        compilation_config=config.compilation_config,
        model_config=SimpleNamespace(is_encoder_decoder=False),
        kv_cache_config=cache_config(recurrent=recurrent),
        cudagraph_dispatcher=dispatcher,
        uniform_decode_query_len=query,
        # The last row is what an earlier, larger batch left.
        input_batch=SimpleNamespace(
            lora_id_to_lora_request={},
            num_computed_tokens_cpu=np.array([*computed, 0]),
            num_prompt_tokens=np.full(len(computed) + 1, query),
        ),
    )
    mode, *_ = runner._determine_batch_execution_and_padding(
        query * len(computed), len(computed), np.full(len(computed), query), query, False
    )
    return mode.name


def v2_runner(**attributes):
    """One whose requests are already up to date."""
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    steps = ("finish_requests", "free_states", "add_requests", "update_requests")
    return bare(GPUModelRunner, **dict.fromkeys(steps, lambda _: None), **attributes)


def v2_graph_mode(monkeypatch, query: int, computed: list[int], recurrent: bool) -> str:
    import numpy as np
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager
    from vllm.v1.worker.gpu.states import RequestState

    def stop(step, descriptor):
        raise Dispatched(descriptor.cg_mode.name)

    run_as_only_rank(monkeypatch)
    config = graph_config(query)
    manager = ModelCudaGraphManager(config, "cpu", config.compilation_config.cudagraph_mode, query)
    manager._graphs_captured = True
    rows = {f"request {row}": row for row in range(len(computed))}
    runner = v2_runner(
        kv_cache_config=cache_config(recurrent=recurrent),
        cudagraph_manager=manager,
        block_tables=SimpleNamespace(apply_staged_writes=lambda: None),
        req_states=bare(
            RequestState,
            req_id_to_index=rows,
            num_computed_prefill_tokens=np.array([*computed, 0]),
            prefill_len=SimpleNamespace(np=np.full(len(computed) + 1, query)),
        ),
        is_encoder_decoder=False,
        dp_size=1,
        dp_rank=0,
        prepare_inputs=stop,
    )
    step = SchedulerOutput.make_empty()
    step.num_scheduled_tokens = dict.fromkeys(rows, query)
    step.total_num_scheduled_tokens = query * len(rows)
    with pytest.raises(Dispatched) as dispatched:
        runner.execute_model(step)
    return dispatched.value.args[0]


@pytest.mark.parametrize("query", [1, 3], ids=["no drafts", "2 drafts"])
@pytest.mark.parametrize("graph_mode", [v1_graph_mode, v2_graph_mode])
class TestAPromptAsLongAsADecodeStep:
    def test_it_does_not_replay_the_decode_graph(self, monkeypatch, graph_mode, query):
        assert graph_mode(monkeypatch, query, computed=[0], recurrent=True) == "NONE"
        assert graph_mode(monkeypatch, query, computed=[query, 0], recurrent=True) == "NONE"

    def test_decodes_and_models_without_state_still_do(self, monkeypatch, graph_mode, query):
        assert graph_mode(monkeypatch, query, computed=[query, query], recurrent=True) == "FULL"
        assert graph_mode(monkeypatch, query, computed=[query, 0], recurrent=False) == "FULL"


@pytest.mark.parametrize(("prefilling", "expected"), [(True, None), (False, 3)])
def test_the_speculator_agrees_with_the_v2_runner(monkeypatch, prefilling, expected):
    import numpy as np
    import torch
    from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
    from vllm.v1.worker.gpu.spec_decode.eagle import speculator as eagle

    def stop(manager, requests, tokens, uniform_token_count, **_):
        raise Dispatched(uniform_token_count)

    monkeypatch.setattr(eagle, "prepare_eagle_inputs", lambda *_: None)
    monkeypatch.setattr(eagle, "dispatch_cg_and_sync_dp", stop)
    batch = InputBatch.make_dummy(1, 3, InputBuffers(1, 3, torch.device("cpu")))
    batch.is_prefilling_np = np.array([prefilling])
    buffers = ("hidden_states", "temperature", "seeds", "idx_mapping")
    unused = ("last_token_indices", "current_draft_step", "input_buffers", "max_num_reqs")
    speculator = bare(
        eagle.EagleSpeculator,
        **dict.fromkeys(buffers, torch.zeros(3)),
        **dict.fromkeys((*unused, "prefill_cudagraph_manager", "dp_size", "dp_rank")),
        kv_cache_config=cache_config(recurrent=True),
    )
    with pytest.raises(Dispatched) as dispatched:
        speculator.propose(batch, {}, {}, torch.zeros(3), None, *torch.zeros(6, 3))
    assert dispatched.value.args == (expected,)


def test_the_v2_runner_zeroes_recycled_blocks():
    import contextlib

    import torch
    from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.kv_cache_interface import FullAttentionSpec
    from vllm.v1.worker import gpu_worker
    from vllm.v1.worker.utils import AttentionGroup

    # Each of the scheduler's 4 blocks of 32 tokens is two of the kernel's.
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    spec = FullAttentionSpec(32, num_kv_heads=1, head_size=32, dtype=torch.float32)
    shape = TritonAttentionBackend.get_kv_cache_shape(8, 16, 1, 32)
    layer = SimpleNamespace(kv_cache=torch.full(shape, torch.nan, device=device))
    config = graph_config(1)
    config.compilation_config.static_forward_context["attention"] = layer
    runner = v2_runner(
        device=device,
        cache_config=config.cache_config,
        compilation_config=config.compilation_config,
        attn_groups=[[AttentionGroup(TritonAttentionBackend, ["attention"], spec, 0)]],
        block_tables=SimpleNamespace(kernel_block_sizes=[16], apply_staged_writes=lambda: None),
        kv_connector=SimpleNamespace(no_forward=lambda _: None),
        initialize_kv_cache=lambda _: None,
    )
    worker = bare(
        gpu_worker.Worker,
        vllm_config=config,
        cache_config=config.cache_config,
        model_config=SimpleNamespace(enable_return_routed_experts=False),
        model_runner=runner,
        _maybe_get_memory_pool_context=lambda tag: contextlib.nullcontext(),
    )
    worker.initialize_from_config(cache_config(recurrent=True))

    step = SchedulerOutput.make_empty()
    step.new_block_ids_to_zero = [1, 3]
    runner.execute_model(step)
    blocks = layer.kv_cache.view(4, -1)
    assert blocks[[1, 3]].eq(0).all(), "a new request would attend to what the last one left"
    assert blocks[[0, 2]].isnan().all()
