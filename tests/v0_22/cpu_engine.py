"""A real 0.22.1 engine in this process, set up as on a GPU, with our kernels emulated.

The model is compiled by vLLM's own back end. There are no CUDA graphs here, so a step that would
replay a full one runs the code that it would be captured from.
"""

import contextlib
import os
from types import SimpleNamespace

import torch

from tests.kernels import emulator


def start(model, backend, is_async, **options):
    """The engine and its model runner. It changes vLLM for good, so use a process of its own."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    _stand_in_for_hopper(backend, is_async)
    _stand_in_for_streams()
    engine = LLM(
        str(model),
        language_model_only=True,
        distributed_executor_backend=UniProcExecutor,
        block_size=32,
        max_model_len=256,
        max_num_seqs=3,
        max_num_batched_tokens=160,  # Too many for our kernels, which are slow to emulate.
        kv_cache_memory_bytes=2**25,
        gpu_memory_utilization=0.1,
        **options,
    )
    runner = engine.llm_engine.model_executor.driver_worker.model_runner
    _decode_uncompiled(runner)
    return engine, runner


def _stand_in_for_hopper(backend, is_async):
    from vllm.compilation.passes.pass_manager import FixFunctionalizationPass
    from vllm.config import CompilationMode
    from vllm.model_executor.layers.fused_moe.layer import MoERunner
    from vllm.platforms import current_platform
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    from vllm_graft.adapters import binding, moe
    from vllm_graft.adapters.v0_22 import decoder

    update_config = current_platform.check_and_update_config

    def keep_gpu_defaults(config):
        update_config(config)
        config.compilation_config.mode = CompilationMode.VLLM_COMPILE
        config.compilation_config.backend = backend
        config.compilation_config.compile_sizes = []
        config.scheduler_config.async_scheduling = is_async

    type(current_platform).check_and_update_config = staticmethod(keep_gpu_defaults)
    MoERunner._select_forward = lambda _: torch.ops.vllm.moe_forward_shared
    moe._LAYOUTS["CPU"] = {}  # Without AVX-512 it reads the weights as Triton's does.
    GPUModelRunner._dummy_sampler_run = lambda *_: None  # It takes 20 s in Triton's interpreter.
    FixFunctionalizationPass.__call__ = lambda *_: None  # It names operators that only CUDA has.
    binding.check_machine = emulator.load
    decoder._check_compilation = lambda _: None


def _stand_in_for_streams():
    def nothing(*_):
        pass

    def done(*_, **__):
        return SimpleNamespace(record=nothing, synchronize=nothing, wait_stream=nothing)

    from vllm.v1.worker import cpu_model_runner, gpu_model_runner

    class Torch:
        Event = staticmethod(done)
        cuda = SimpleNamespace(Stream=done, current_stream=done, stream=contextlib.nullcontext)

        def __getattr__(self, name):
            return getattr(torch, name)

    gpu_model_runner.torch = Torch()
    cpu_model_runner._torch_cuda_wrapper = contextlib.nullcontext


def _decode_uncompiled(runner):
    from vllm.forward_context import get_forward_context

    from vllm_graft.adapters.v0_22.runner import uncompiled

    forward = runner._model_forward

    def forward_as_captured(**inputs):
        batches = get_forward_context().attn_metadata.values()
        decodes = not any(getattr(batch, "num_prefills", 0) for batch in batches)
        with uncompiled(runner.model) if decodes else contextlib.nullcontext():
            return forward(**inputs)

    runner._model_forward = forward_as_captured
