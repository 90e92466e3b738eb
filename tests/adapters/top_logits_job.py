"""Serves the same requests from the whole head and from its copy, in a process of its own."""

import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch

from scripts.harness import geometry
from scripts.harness.engine import start_engine
from tests.serving.prefix_job import NARROW
from vllm_graft.verify import job

SAMPLINGS = [
    {"temperature": 0},
    {"top_k": 20, "top_p": 0.95, "presence_penalty": 1.5},
    {"temperature": 0.7, "top_k": 5, "min_p": 0.05, "repetition_penalty": 1.2},
]


def with_and_without_the_copy(on_gpu, drafts):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    if not on_gpu:
        emulate_the_head_and_sampling_alone()
    sizes = {"vocabulary": 32_000, "num_experts": 16} if on_gpu else {"vocabulary": 2048, **NARROW}
    with tempfile.TemporaryDirectory() as folder:
        engine = start_engine(
            str(geometry.write_config(Path(folder), on_gpu, 4, **sizes)),
            [1, 2],
            drafts,
            load_format="dummy",
            max_model_len=4096 if on_gpu else 512,
            max_num_seqs=2,  # Up to 8 tokens, whose whole head is our linear kernel's.
            max_num_batched_tokens=512,
            enable_prefix_caching=False,
            kv_cache_memory_bytes=2**29 if on_gpu else 2**26,
            gpu_memory_utilization=0.01,
            enforce_eager=not on_gpu,
        )
        engine.collective_rpc("refill_weights")
        (worker,) = engine.collective_rpc(lambda worker: worker)
        for name in ("graft_start_checking_top_logits", "graft_finish_checking_top_logits"):
            setattr(worker, name, getattr(job.Extension, name).__get__(worker))
        runner, tokens = worker.model_runner, 100 if on_gpu else 3
        state, head = runner.model_state, runner.model.language_model.lm_head

        def serve(samplings):
            """The tokens, and how many rows of logits came from the copy."""
            checks = state.graft_kernel and worker.graft_start_checking_top_logits()
            options = [each | {"seed": seed} for seed, each in enumerate(samplings)]
            outputs = job._generate(
                engine, [[1, 2], [3], [4, 5]][: len(options)], 2, tokens, options
            )
            rows = worker.graft_finish_checking_top_logits()[0] if checks else 0
            return [list(output.outputs[0].token_ids) for output in outputs], rows

        result = {"ours": serve(SAMPLINGS), "logprobs": serve([SAMPLINGS[1] | {"logprobs": 0}])}
        kernel, state.graft_kernel = state.graft_kernel, None
        result["whole"] = serve(SAMPLINGS)
        state.graft_kernel = kernel

        run = {"prompts": [[1, 2]], "batch": 1}
        result["fresh"] = job.check_top_logits(engine, run, tokens)
        head.weight.data.copy_(head.weight.roll(len(head.weight) // 3, 0))
        result["stale"] = job.check_top_logits(engine, run, tokens)
        runner.on_target_weights_replaced()
        result["renewed"] = job.check_top_logits(engine, run, tokens)
        return result | {"steps_played": runner.graft_replay.steps_played if on_gpu else None}


def emulate_the_head_and_sampling_alone():
    os.environ["VLLM_GRAFT_KERNELS"] = "1"
    from tests.kernels import emulator
    from vllm_graft.adapters import linear, sampling, top_logits
    from vllm_graft.adapters.graft import Symbol

    def bind_with_the_head(runner):
        head = runner.model.language_model.lm_head
        head.cpu_linear = torch.nn.functional.linear  # A CPU would read a packed copy.
        linear.bind(head, runner.vllm_config)
        top_logits.bind(runner)

    emulator.load()
    sampling.binding = SimpleNamespace(has_kernels=lambda config: True)
    sampling.top_logits = SimpleNamespace(bind=bind_with_the_head)
    top_logits._MODELS = (Symbol("vllm.models.qwen3_5:Qwen3_5MoeForCausalLM"),)
