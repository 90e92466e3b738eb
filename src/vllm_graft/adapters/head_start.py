"""Starts the GPU on a prompt that finds the engine idle, and keeps vLLM's books meanwhile.

Under load, the host prepares a step while the GPU runs the one before it. A lone prompt has no such
step, so the GPU would wait for all of that work. Here the model is launched first. Stock code then
takes the step as always, but for what has been done.
"""

import dataclasses
import functools
import logging
import sys
from collections.abc import Callable
from typing import Any

import torch

from vllm_graft.adapters import (
    binding,
    gated_delta,
    gated_delta_prefill,
    lone_prompt,
    mixed_step,
    model_call,
    steady,
    whole_prompt,
)
from vllm_graft.adapters.graft import (
    Gone,
    Symbol,
    note_launch,
    report_ready,
    report_stock,
    require_declared,
)
from vllm_graft.adapters.lone_prompt import LonePrompt
from vllm_graft.kernels.library import Unsupported, require

NAME = "the head start"

_RUNNER = Symbol(
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner",
    wraps="capture_model execute_model",
    uses="fast_prefill speculator",
    since="0.36.0",
)
_GRAPHS = Symbol(
    "vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager", wraps="run_pw_graph", since="0.36.0"
)
_MODEL_STATE = Symbol(
    "vllm.v1.worker.gpu.model_states.mamba_hybrid:MambaHybridModelState",
    wraps="prepare_attn",
    uses="add_request preprocess_state",
    since="0.36.0",
)
_STATE_MOVES = Symbol(
    "vllm.v1.worker.mamba_utils:MambaSpecDecodeGPUContext",
    wraps="run_fused_precopy",
    since="0.36.0",
)
_STEP = Symbol(
    "vllm.v1.core.sched.output:SchedulerOutput",
    uses="finished_req_ids free_encoder_mm_hashes kv_cache_block_copies mamba_prefill_checkpoints "
    "new_block_ids_to_zero preempted_req_ids scheduled_new_reqs",
    since="0.36.0",
)
_REQUEST = Symbol(
    "vllm.v1.core.sched.output:NewRequestData",
    uses="block_ids num_computed_tokens prefill_token_ids prompt_token_ids req_id sampling_params",
    since="0.36.0",
)
_READS = (
    Symbol(
        "vllm.v1.worker.gpu.block_table:BlockTables",
        uses="has_sliding_window_groups",
        since="0.36.0",
    ),
    Symbol("vllm.config.vllm:VllmConfig", uses="use_replayssm_trackers", since="0.36.0"),
    Symbol("vllm.config.parallel:ParallelConfig", uses="world_size_across_dp"),
)

# Any other field that is set, such as a request's images, leaves the step to stock code.
_STEP_FIELDS = steady.STEP_FIELDS.union(_STEP.uses.split())
_REQUEST_FIELDS = frozenset(_REQUEST.uses.split())

_logger = logging.getLogger("vllm.graft")
# While stock code takes a step that has been launched: the calls to leave out, and their results.
_done: dict[str, Any] = {}


def extend(stock: dict[str, Any]) -> None:
    _RUNNER.wrap(capture_model=_capture_and_bind)


def _capture_and_bind(stock: Callable[..., int], runner: Any, *, profile_only: bool = False) -> int:
    runner.graft_lone_prompt = None
    size = stock(runner, profile_only=profile_only)
    if profile_only or not binding.has_kernels(runner.vllm_config):
        return size
    try:
        steady.check_runner(runner)
        bind(runner)
        whole_prompt.bind(runner)
        mixed_step.bind(runner)
    except Unsupported as reason:
        _logger.info("graft: %s is off: %s", NAME, reason)
    except Gone as gone:
        report_stock(NAME, str(gone))
    return size


def bind(runner: Any) -> None:
    require(_STEP.member("mamba_prefill_checkpoints").exists, "it needs vLLM 0.36.0 or later")
    for module in (sys.modules[__name__], lone_prompt, model_call):
        require_declared(module)
    config = runner.vllm_config
    require(config.parallel_config.world_size_across_dp == 1, "there are several ranks")
    require(
        _MODEL_STATE.is_type_of(runner.model_state)
        and runner.fast_prefill is None
        and not runner.block_tables.has_sliding_window_groups,
        "the model's cache is not of gated delta and full attention",
    )
    layers = [each for name, each in runner.model.named_modules() if gated_delta.covers(name, each)]
    require(
        all(map(gated_delta_prefill.takes_every_batch, layers)),
        f"{gated_delta_prefill.KERNEL} does not take every prompt",
    )
    _GRAPHS.wrap(run_pw_graph=_run_model)
    _MODEL_STATE.wrap(prepare_attn=_describe_batch)
    _STATE_MOVES.wrap(run_fused_precopy=_move_states)
    _RUNNER.wrap(execute_model=_execute)
    runner.graft_lone_prompt = LonePrompt(runner)
    report_ready(NAME, "for a text prompt that has a step to itself")


def is_lone_prompt(step: Any) -> bool:
    return (
        len(step.scheduled_new_reqs) == len(step.num_scheduled_tokens) == 1
        and step.total_num_scheduled_tokens > 1  # One token may run as a decode.
        and not step.scheduled_spec_decode_tokens
        and not steady.sets_other_fields(step, _STEP_FIELDS)
        and not steady.sets_other_fields(step.scheduled_new_reqs[0], _REQUEST_FIELDS)
    )


def _execute(stock: Callable[..., Any], runner: Any, step: Any, *args: Any, **options: Any) -> Any:
    output, is_plain = None, not options and all(arg is None for arg in args)
    if runner.graft_lone_prompt and is_plain and is_lone_prompt(step):
        with torch.inference_mode():
            output = runner.graft_lone_prompt.launch(step)
    if output is None:
        return stock(runner, step, *args, **options)
    note_launch(NAME)
    _done.update(model=output, moves=None)
    # After the model, only a drafter and the moves of a ring's cursors need the batch described.
    if runner.speculator is None and not runner.vllm_config.use_replayssm_trackers:
        _done.update(description=None)
    try:
        rest = dataclasses.replace(step, new_block_ids_to_zero=None, kv_cache_block_copies=None)
        result = stock(runner, rest, *args)
        if "model" in _done:
            raise RuntimeError(f"vLLM ran a prompt that {NAME} had run, outside a piecewise graph")
        return result
    finally:
        _done.clear()


def _unless_done(call: str, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return _done.pop(call) if call in _done else stock(*args, **kwargs)


_run_model = functools.partial(_unless_done, "model")
_describe_batch = functools.partial(_unless_done, "description")
_move_states = functools.partial(_unless_done, "moves")
