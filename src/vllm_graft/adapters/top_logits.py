"""Gives a small batch only the logits that its requests' top k can hold, from an 8-bit head.

The others are -inf. Sampling would have dropped them, so each request gets the same tokens.
"""

import functools
import logging
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from vllm_graft.adapters import linear, sampler
from vllm_graft.adapters.dispatch import offer_calls
from vllm_graft.adapters.graft import (
    Gone,
    Symbol,
    note_launch,
    report_ready,
    report_stock,
    require_declared,
)
from vllm_graft.kernels.library import Unsupported, is_token_rows, require
from vllm_graft.kernels.matrix import Matrix
from vllm_graft.kernels.top_logits.int8_head import Int8Head
from vllm_graft.kernels.top_logits.launcher import most_tokens, top_logits

KERNEL = "the top-logits kernel"
MAX_TOP_K = 128  # A larger one leaves too many rows to rescore.

_RUNNER = Symbol(
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner",
    wraps="on_target_weights_replaced sample",
    uses="masked_token_ids model model_memory_usage model_state rejection_sampler sampler",
    since="0.36.0",
)
_STATE = Symbol(
    "vllm.v1.worker.gpu.model_states.interface:ModelState",
    wraps="compute_sample_logits",
    since="0.36.0",
)
# New weights for a drafter end with this call, and may have included the head that it shares.
_DRAFT_RENEWAL = Symbol(
    "vllm.model_executor.layers.quantization.online.lm_head", wraps="refresh_quantized_lm_heads"
)
_MODELS = (
    Symbol(
        "vllm.models.qwen3_5.nvidia.model:Qwen3_5ForCausalLM",
        uses="compute_logits lm_head",
        since="0.36.0",
    ),
    Symbol(
        "vllm.models.qwen3_5.nvidia.model:Qwen3_5MoeForCausalLM",
        uses="logits_processor",
        since="0.36.0",
    ),
)
_READS = (
    Symbol(
        "vllm.model_executor.layers.logits_processor:LogitsProcessor",
        uses="forward head_dtype org_vocab_size",
    ),
    Symbol(
        "vllm.model_executor.layers.vocab_parallel_embedding:ParallelLMHead",
        uses="tp_size weight_loader",
    ),
    Symbol("vllm.v1.worker.gpu.buffer_utils:UvaBackedTensor", uses="np"),
    Symbol("vllm.config.model:ModelConfig", uses="enable_sleep_mode"),
    Symbol("vllm.v1.worker.gpu.input_batch:InputBatch", uses="idx_mapping_np num_draft_tokens"),
)
_logger = logging.getLogger("vllm.graft")
_bound: "weakref.WeakSet[TopLogits]" = weakref.WeakSet()


def bind(runner: Any) -> None:
    """After the sampler has been bound, and before vLLM sizes its cache."""
    try:
        require_declared(sys.modules[__name__])
        kernel = TopLogits(runner.sampler, runner.rejection_sampler, _checked_model(runner))
    except Unsupported as reason:  # The operator's choice, to which `require` does not object.
        _logger.info("graft: %s is off: %s", KERNEL, reason)
        return
    except Gone as gone:
        report_stock(KERNEL, str(gone))
        return
    _bound.add(kernel)
    _RUNNER.wrap(sample=_name_batch, on_target_weights_replaced=_renew)
    _DRAFT_RENEWAL.wrap(refresh_quantized_lm_heads=_renew)
    offer_calls(_STATE, "compute_sample_logits")
    runner.model_state.graft_kernel = kernel
    runner.model_memory_usage += sum(tensor.nbytes for tensor in kernel.copy.tensors)
    tokens = most_tokens(kernel.head().depth)
    report_ready(KERNEL, f"for up to {tokens} tokens, greedy or with a top-k up to {MAX_TOP_K}")


def _checked_model(runner: Any) -> Any:
    require(_STATE.is_required, "it needs vLLM 0.36.0 or later")
    require(bool(getattr(runner.sampler, "graft_kernel", None)), f"{sampler.KERNEL} is off")
    require(not runner.sampler.compute_nans, "NaNs are counted in all logits")
    require(runner.masked_token_ids is None, "some tokens are masked")
    require(not runner.vllm_config.model_config.enable_sleep_mode, "sleep mode is on")
    model = getattr(runner.model, "language_model", runner.model)
    require(any(kind.is_type_of(model) for kind in _MODELS), "the model has its own logits")
    require(model.lm_head.tp_size == 1, "the head is split over several ranks")
    require(
        bool(getattr(model.lm_head.quant_method, "graft_kernel", None)),
        f"{linear.KERNEL} does not take the head",
    )
    require(model.logits_processor.head_dtype == torch.bfloat16, "the logits are not BF16")
    return model


class TopLogits:
    """What it decides depends only on which requests there are, as step replay needs."""

    def __init__(self, own_sampler: Any, verifier: Any, model: Any) -> None:
        self._sampler, self._verifier, self._model = own_sampler, verifier, model
        self.copy = Int8Head(self.head())
        _follow_loads(model.lm_head.weight)

    def head(self) -> Matrix:
        """Without the rows that pad it. It is looked up at each use, because vLLM may reload it."""
        weights = linear.matrix_of(self._model.lm_head).values
        return Matrix(weights[: self._model.logits_processor.org_vocab_size])

    def __call__(self, state: Any, hidden_states: torch.Tensor) -> torch.Tensor | None:
        batch, head = getattr(state, "graft_batch", None), self.head()
        if (
            batch is None
            or len(hidden_states) > most_tokens(head.depth)
            or not is_token_rows(hidden_states, head.depth)
            or not self._needs_only_top_k(batch)
        ):
            return None
        step, settings = sampler.step_of(batch), sampler.settings_of(self._sampler)
        try:
            logits = top_logits(hidden_states, head, self.copy, step, settings)
        except Unsupported:  # The sampling kernel refuses the same tables next, and says why.
            return None
        note_launch(KERNEL)
        return logits

    def _needs_only_top_k(self, batch: Any) -> bool:
        own, slots = self._sampler, batch.idx_mapping_np
        if not sampler.takes(own, batch) or own.get_logprobs_dims(slots):
            return False
        if batch.num_draft_tokens and not getattr(self._verifier, "graft_kernel", None):
            return False
        states, penalties = own.sampling_states, own.penalties_state
        is_short = (states.temperature.np[slots] == 0) | (states.top_k.np[slots] <= MAX_TOP_K)
        only_lowers = (
            (penalties.repetition_penalty.np[slots] >= 1)
            & (penalties.frequency_penalty.np[slots] >= 0)
            & (penalties.presence_penalty.np[slots] >= 0)
        )
        return bool((is_short & only_lowers).all())


def _name_batch(
    stock: Callable[..., Any],
    runner: Any,
    hidden_states: Any,
    input_batch: Any,
    grammar_output: Any,
) -> Any:
    """vLLM asks for the logits without saying whose they are. A grammar may forbid the best."""
    runner.model_state.graft_batch = input_batch if grammar_output is None else None
    try:
        return stock(runner, hidden_states, input_batch, grammar_output)
    finally:
        runner.model_state.graft_batch = None


def _renew(stock: Callable[..., None], owner: Any) -> None:
    stock(owner)
    _refill()


def _follow_loads(weight: Any) -> None:
    """A trainer may pass `load_weights` a new head, and tell no runner."""
    stock = weight.weight_loader

    @functools.wraps(stock)  # Reloading asks a loader for its name and its signature.
    def load(param: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        stock(param, *args, **kwargs)
        if param is weight:  # Reloading fills stand-ins first, and then tells the runner.
            _refill()

    weight.weight_loader = load


def _refill() -> None:
    for kernel in _bound:
        kernel.copy.refill(kernel.head())
