"""Replays a small decode step from tapes while the batch stays the same.

Around the model's own graph, vLLM launches dozens of small kernels from Python, which takes the
host longer than our kernels take the GPU. The tapes hold those same stock kernels.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from vllm._graft.kernels import report_in_use

from vllm_graft.adapters import binding, steady
from vllm_graft.adapters.tape import Recorder, Tape
from vllm_graft.kernels.library import Unsupported

NAME = "step replay"
_PATIENCE = 4  # Equal steps before a recording, which costs about as much as one more.
_logger = logging.getLogger("vllm.graft")


def extend(stock: dict[str, Any]) -> None:
    runner_class = stock["GPUModelRunner"]
    capture_model = runner_class.capture_model

    @functools.wraps(capture_model)
    def capture_and_bind(runner: Any, *, profile_only: bool = False) -> int:
        runner.graft_replay = None
        size: int = capture_model(runner, profile_only=profile_only)
        if not profile_only:
            _bind(runner)
        return size

    runner_class.capture_model = capture_and_bind
    _route(runner_class, "execute_model", StepReplay.execute)
    _route(runner_class, "sample", StepReplay.after_execute)
    _route(runner_class, "postprocess_sampled", StepReplay.after_execute)


def _route(stock_class: Any, method: str, handler: Callable[..., Any]) -> None:
    stock_method = getattr(stock_class, method)

    @functools.wraps(stock_method)
    def replayed_or_stock(owner: Any, *args: Any, **kwargs: Any) -> Any:
        if owner.graft_replay is None:
            return stock_method(owner, *args, **kwargs)
        return handler(owner.graft_replay, stock_method, owner, *args, **kwargs)

    stock_class.graft_replay = None
    setattr(stock_class, method, replayed_or_stock)


@torch.inference_mode()
def _bind(runner: Any) -> None:
    try:
        binding.check_machine()
        binding.check_config(runner.vllm_config)
        steady.check_runner(runner)
    except Unsupported as reason:
        _logger.info("graft: %s is off: %s", NAME, reason)
        return
    runner.graft_replay = StepReplay(Recorder())
    if runner.speculator is not None:
        if not hasattr(runner.speculator, "graft_replay"):
            _route(type(runner.speculator), "propose", StepReplay.after_execute)
        runner.speculator.graft_replay = runner.graft_replay
    report_in_use(NAME, f"for steady decode steps of up to {steady.MAX_TOKENS} tokens")


class StepReplay:
    """Any step that differs from the one before it drops the tapes and runs stock code."""

    def __init__(self, recorder: Recorder) -> None:
        self.enabled = True
        self.steps_played = 0
        self._recorder = recorder
        self._tapes: dict[Callable[..., Any], Tape] = {}
        self._shape: object | None = None
        self._repeats = 0
        self._graphs_due: int | None = None  # The launch count at which the last step qualifies.
        self._sampling_repeats = False

    def execute(self, stock: Any, runner: Any, step: Any, *args: Any, **options: Any) -> Any:
        is_plain = self.enabled and not options and all(arg is None for arg in args)
        shape = steady.shape_of(step) if is_plain else None
        qualifies = self._tapes or self._graphs_due == Recorder.vllm_graphs_launched
        if shape is None or shape != self._shape or not qualifies:
            self._tapes.clear()
            self._shape, self._repeats = shape, 0
        self._repeats += 1
        if self._repeats > _PATIENCE and self._play_execute(stock, runner, step):
            return None

        launched = Recorder.vllm_graphs_launched
        result = stock(runner, step, *args, **options)
        state, self._graphs_due = runner.execute_model_state, None
        if shape is not None and not state.input_batch.has_prefill:
            self._graphs_due = launched + steady.full_graphs_in_step(runner, state)
        return result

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
        try:
            self._tapes[stock] = self._recorder.record(call)
        except RuntimeError:  # Nothing has run on the GPU, so stock code can still take the call.
            _logger.exception("graft: %s is off: %s cannot be recorded", NAME, stock.__name__)
            self.enabled = self._sampling_repeats = False
        return self.enabled


def _advance_host_lengths(batch: Any, requests: Any) -> None:
    """Sampling that is not on tape may read these."""
    computed = requests.num_computed_tokens_np[batch.idx_mapping_np]
    batch.num_computed_tokens_np[:] = computed
    batch.seq_lens_cpu_upper_bound.numpy()[: batch.num_reqs] = computed + batch.num_scheduled_tokens
