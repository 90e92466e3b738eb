"""Run by nodes.py: imports vLLM once, then forks a child for each job on standard input.

A job starts real vLLM, by fork unless it says otherwise, and may sabotage one of its processes.
"""

import contextlib
import importlib.util
import json
import os
import sys
import traceback
import types
from pathlib import Path

MODULE = "vllm.users_module"
START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"


def before(owner, name, action, *, static=False):
    stock = getattr(owner, name)

    def act_first(*args, **kwargs):
        action(**kwargs)
        return stock(*args, **kwargs)

    setattr(owner, name, staticmethod(act_first) if static else act_first)


def edit_the_managed_file(**_):
    Path(importlib.util.find_spec(MODULE).origin).write_text("VALUE = 'edited'\n")


def replace_the_module_in_rank_1(rank, **_):
    if rank == 1:
        sys.modules[MODULE] = types.ModuleType(MODULE)


def sabotage(kind, start_method):
    from vllm.v1.engine.utils import CoreEngineProcManager
    from vllm.v1.executor.multiproc_executor import MultiprocExecutor, WorkerProc

    def edit_and_start(**_):
        edit_the_managed_file()
        os.environ[START_METHOD] = start_method

    if kind == "edit before the engine":
        before(CoreEngineProcManager, "__init__", edit_and_start)
    elif kind == "edit before the workers":
        before(MultiprocExecutor, "_init_executor", edit_and_start)
    elif kind == "replace a module":
        before(WorkerProc, "worker_main", replace_the_module_in_rank_1, static=True)


def run(job):
    os.environ.update(job["environment"])
    sabotage(job["sabotage"], job["start_method"])
    if job["command"] == "serve":
        from vllm.entrypoints.cli.main import main

        sys.argv = ["vllm", "serve", *job["arguments"]]
        main()
    else:
        from vllm import LLM, EngineArgs, SamplingParams
        from vllm.engine.arg_utils import FlexibleArgumentParser

        parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
        given = vars(parser.parse_args(["--model", *job["arguments"]]))
        defaults = vars(parser.parse_args([]))
        llm = LLM(**{name: value for name, value in given.items() if value != defaults[name]})
        greedy = SamplingParams(temperature=0, max_tokens=2)
        (output,) = llm.generate({"prompt_token_ids": [1, 2, 3]}, greedy, use_tqdm=False)
        print("generated", len(output.outputs[0].token_ids), "tokens")


def preload():
    from vllm import ModelRegistry
    from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM
    from vllm.platforms import current_platform

    for model in (Qwen3ForCausalLM, Qwen3MoeForCausalLM):
        ModelRegistry.register_model(model.__name__, model)  # Saves a subprocess.
    for module in ("entrypoints.cli.serve", "v1.worker.cpu_worker", "v1.engine.async_llm"):
        importlib.import_module(f"vllm.{module}")

    if importlib.util.find_spec("vllm._C_AVX2") is None:  # The model cannot run without it.
        from vllm.v1.worker.cpu_model_runner import CPUModelRunner

        CPUModelRunner.warming_up_model = lambda _: None

    platform = type(current_platform)
    configure = platform.check_and_update_config

    def configure_and_fork(config):
        configure(config)
        os.environ[START_METHOD] = "fork"  # The CPU platform alone insists on spawn.

    platform.check_and_update_config = staticmethod(configure_and_fork)


def main():
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    preload()
    for line in sys.stdin:
        job = json.loads(line)
        if pid := os.fork():
            print(pid, file=replies)
            print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), file=replies)
            continue
        os.setsid()
        log = os.open(job["log"], os.O_WRONLY | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        try:
            with contextlib.suppress(KeyboardInterrupt):
                run(job)
        except Exception:
            traceback.print_exc()
            sys.exit(1)
        return


if __name__ == "__main__":
    main()
