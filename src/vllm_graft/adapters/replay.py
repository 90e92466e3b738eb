"""Replays a small decode step from tapes while the batch stays the same.

Around the model's own graph, vLLM launches dozens of small kernels from Python, which takes the
host longer than our kernels take the GPU. The tapes hold those same stock kernels.
"""

import functools
import logging
import sys
from collections.abc import Callable
from typing import Any

import torch

from vllm_graft.adapters import binding, ranks, state_ring, steady, tape
from vllm_graft.adapters.graft import (
    Gone,
    Symbol,
    note_launch,
    report_ready,
    report_stock,
    require_declared,
)
from vllm_graft.adapters.ranks import Outcome, Ranks
from vllm_graft.adapters.tape import Recorder, Tape
from vllm_graft.kernels.library import Unsupported

NAME = "step replay"
_RETURN_STEPS = 4  # Within so many of a request's end, its client often sends the next.
_FIRST_PAUSE = 64  # Steps left to stock after a failed recording. It doubles with each in a row.
_BYTES_PER_LOGIT = 16  # The logits, and the FP32 copies that stock's sampler makes of them.

_RUNNER = Symbol(
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner",
    wraps="capture_model execute_model postprocess_sampled sample",
    uses="draft_tokens_handler execute_model_state output_copy_stream req_states sample_tokens "
    "update_requests vocab_size",
)
_READS = (
    Symbol(
        "vllm.v1.worker.gpu.input_batch:InputBatch",
        uses="has_prefill idx_mapping_np num_computed_tokens_np num_reqs num_scheduled_tokens "
        "seq_lens_cpu_upper_bound",
    ),
    Symbol("vllm.v1.worker.gpu.states:RequestState", uses="num_computed_tokens_np"),
    Symbol("vllm.v1.worker.gpu.spec_decode.utils:DraftTokensHandler", uses="begin_step"),
)
_logger = logging.getLogger("vllm.graft")


def extend(stock: dict[str, Any]) -> None:
    _RUNNER.wrap(
        capture_model=_capture_and_bind,
        execute_model=_execute,
        sample=_after_execute,
        postprocess_sampled=_after_execute,
    )
    _RUNNER.value.graft_replay = None


def _capture_and_bind(stock: Callable[..., int], runner: Any, *, profile_only: bool = False) -> int:
    runner.graft_replay = None
    size = stock(runner, profile_only=profile_only)
    if not profile_only:
        _bind(runner)
    return size


def _route(
    handler: Callable[..., Any], stock: Callable[..., Any], owner: Any, *args: Any, **kwargs: Any
) -> Any:
    if owner.graft_replay is None:
        return stock(owner, *args, **kwargs)
    return handler(owner.graft_replay, stock, owner, *args, **kwargs)


@torch.inference_mode()
def _bind(runner: Any) -> None:
    try:
        binding.check_machine()
        binding.check_config(runner.vllm_config)
        for module in (sys.modules[__name__], ranks, steady, tape):
            require_declared(module)
        ranks.check_runner(runner)
        steady.check_runner(runner)
    except Unsupported as reason:
        _logger.info("graft: %s is off: %s", NAME, reason)
        return
    except Gone as gone:
        report_stock(NAME, str(gone))
        return
    recorder = Recorder(steady.MAX_TOKENS * runner.vocab_size * _BYTES_PER_LOGIT)
    parallel = runner.vllm_config.parallel_config
    others = Ranks(parallel.tensor_parallel_size, parallel.data_parallel_size)
    runner.graft_replay = StepReplay(recorder, others)
    if runner.vllm_config.cache_config.use_replayssm:
        state_ring.allow_replayed_steps()
    if runner.speculator is not None:
        steady.SPECULATOR.wrap(propose=_after_execute)
        steady.SPECULATOR.value.graft_replay = None
        runner.speculator.graft_replay = runner.graft_replay
    limits = f"{steady.MAX_REQUESTS} requests and {steady.MAX_TOKENS} tokens"
    report_ready(NAME, f"for steady decode steps of up to {limits}")


class StepReplay:
    """Any step that differs from the one before it drops the tapes and runs stock code.

    A step records one call at most, since all of them would hold its tokens up for several steps.
    """

    def __init__(self, recorder: Recorder, others: Ranks | None = None) -> None:
        self.enabled = True
        self.steps_played = 0
        self._recorder, self._ranks = recorder, others or Ranks()
        self._tapes: dict[Callable[..., Any], Tape] = {}
        self._shape: object | None = None
        self._repeats = 0
        self._requests, self._patience = 0, 1
        self._graphs_due: int | None = None  # The launch count at which the last step qualifies.
        self._sampling_repeats = False
        self._has_recorded = False  # In this step.
        self._paused = 0  # Steps until the next recording.
        self._failures = 0  # In a row.

    def execute(self, stock: Any, runner: Any, step: Any, *args: Any, **options: Any) -> Any:
        try:
            return self._execute(stock, runner, step, *args, **options)
        finally:
            self._ranks.end_step()

    def _execute(self, stock: Any, runner: Any, step: Any, *args: Any, **options: Any) -> Any:
        if self._tapes and self._sampling_repeats and not self._has_recorded:
            self._failures = 0  # The last step was played whole.
        self._has_recorded, self._paused = False, max(0, self._paused - 1)
        is_plain = self.enabled and not options and all(arg is None for arg in args)
        shape = steady.shape_of(step) if is_plain else None
        qualifies = self._tapes or self._graphs_due == Recorder.vllm_graphs_launched
        is_same = shape is not None and shape == self._shape and qualifies
        if not (is_same and self._ranks.agree_as_before()):
            self._tapes.clear()
            self._shape, self._repeats = shape, 0
        self._repeats += 1
        self._note_requests(len(step.num_scheduled_tokens))
        if self._repeats > self._patience and self._play_execute(stock, runner, step):
            return None

        launched = Recorder.vllm_graphs_launched
        result = stock(runner, step, *args, **options)
        state, self._graphs_due = runner.execute_model_state, None
        if shape is not None and not state.input_batch.has_prefill:
            self._graphs_due = launched + steady.full_graphs_in_step(runner, state)
        return result

    def _note_requests(self, count: int) -> None:
        """Sets the equal steps before a recording, which costs about as much as one more. A larger
        batch changes sooner, and waits less for the host."""
        if count != self._requests:
            self._patience = max(count // 2, _RETURN_STEPS if count < self._requests else 1)
            self._requests = count

    @torch.inference_mode()
    def _play_execute(self, stock: Any, runner: Any, step: Any) -> bool:
        if stock not in self._tapes:
            if not self._record(stock, lambda: stock(runner, step) or runner.execute_model_state):
                return False
            batch = self._tapes[stock].result.input_batch
            self._sampling_repeats = steady.sampling_repeats(runner.sampler, batch)
        runner.draft_tokens_handler.begin_step(step)
        runner.update_requests(step)
        # The last step's tokens may still be on their way out of the tapes' memory.
        torch.accelerator.current_stream().wait_stream(runner.output_copy_stream)
        runner.execute_model_state = self._tapes[stock].play()
        _advance_host_lengths(runner.execute_model_state.input_batch, runner.req_states)
        self.steps_played += 1
        note_launch(NAME)
        return True

    def after_execute(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        """For the calls that follow, whose arguments all come from earlier tapes."""
        if (
            self._tapes
            and self._sampling_repeats
            and (stock in self._tapes or self._record(stock, lambda: stock(*args, **kwargs)))
        ):
            return self._tapes[stock].play()
        return stock(*args, **kwargs)

    def _record(self, stock: Any, call: Callable[[], Any]) -> bool:
        if self._paused or self._has_recorded:
            return False
        self._has_recorded = True
        try:
            recorded, outcome = self._recorder.record(call), Outcome.RECORDED
        except RuntimeError:  # Nothing has run on the GPU, so stock code can still take the call.
            message = "graft: %s could not record %s, and tries again after %d steps"
            _logger.warning(message, NAME, stock.__name__, self._next_pause(), exc_info=True)
            outcome = self._recover()
        outcome = self._ranks.worst(outcome)
        if outcome == Outcome.RECORDED:
            self._tapes[stock] = recorded
            return True
        self._sampling_repeats, self._paused = False, self._next_pause()
        self._failures += 1
        self.enabled = outcome != Outcome.BROKEN
        return False

    def _next_pause(self) -> int:
        return _FIRST_PAUSE << self._failures

    def _recover(self) -> Outcome:
        try:
            self._recorder.recover()
        except RuntimeError:
            _logger.exception("graft: %s is off: torch cannot record any more", NAME)
            return Outcome.BROKEN
        return Outcome.FAILED


_execute = functools.partial(_route, StepReplay.execute)
_after_execute = functools.partial(_route, StepReplay.after_execute)


def _advance_host_lengths(batch: Any, requests: Any) -> None:
    """Sampling that is not on tape may read these."""
    computed = requests.num_computed_tokens_np[batch.idx_mapping_np]
    batch.num_computed_tokens_np[:] = computed
    batch.seq_lens_cpu_upper_bound.numpy()[: batch.num_reqs] = computed + batch.num_scheduled_tokens
