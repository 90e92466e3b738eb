"""One layer of a loaded vLLM model three ways: stock code, our kernel, and the FP64 reference."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata

from scripts.harness import inputs
from vllm_graft.adapters import gated_delta, linear, moe
from vllm_graft.kernels.gated_delta.launcher import gated_delta_decode
from vllm_graft.kernels.gated_delta.layer import HEAD, Cache, Requests
from vllm_graft.kernels.gated_delta.reference import gated_delta_reference
from vllm_graft.kernels.linear import launcher
from vllm_graft.kernels.linear.reference import linear_reference
from vllm_graft.kernels.moe.reference import moe_reference
from vllm_graft.kernels.norm.reference import add_norm_reference


@dataclass
class Case:
    stock: Callable[[], torch.Tensor]
    ours: Callable[[], torch.Tensor]
    reference: Callable[[], torch.Tensor]
    least_bytes: int  # What any kernel must move.


def moe_case(runner: Any, tokens: int) -> Case:
    weights = moe.weights_of(runner)
    x = inputs.activations(weights.up.values.device, tokens, weights.up.depth)
    chosen = linear_reference(x, weights.router).topk(weights.top_k).indices.unique()
    expert_bytes = weights.up.values[0].nbytes + weights.down.values[0].nbytes
    always_read = (weights.router, weights.shared_up, weights.shared_down)
    return Case(
        lambda: type(runner).forward.__wrapped__(runner, x, x),
        lambda: runner.forward(x, x),
        lambda: moe_reference(x, weights),
        len(chosen) * expert_bytes + sum(matrix.values.nbytes for matrix in always_read),
    )


def linear_case(layer: Any, tokens: int) -> Case:
    weights, method = linear.matrix_of(layer), layer.quant_method
    x = inputs.activations(weights.values.device, tokens, weights.depth)
    return Case(
        lambda: type(method).apply.__wrapped__(method, layer, x),
        lambda: launcher.linear(x, weights)[0],
        lambda: linear_reference(x, weights),
        weights.values.nbytes,
    )


def norm_case(layer: Any, tokens: int) -> Case:
    x, residual = inputs.activations(layer.weight.device, 2, tokens, len(layer.weight))
    for_stock, for_ours = (x.clone(), residual.clone()), (x.clone(), residual.clone())
    return Case(
        lambda: type(layer).forward.__wrapped__(layer, *for_stock)[0],
        lambda: layer.forward(*for_ours)[0],
        lambda: add_norm_reference(x, residual, layer.weight, layer.variance_epsilon)[0],
        4 * x.nbytes,
    )


def gated_delta_case(layer: Any, tokens: int) -> Case:
    """Each way has a cache of its own. Take the reference first: it starts from ours."""
    weights = gated_delta.weights_of(layer)
    qkvz, ba = inputs.gated_delta_inputs(weights, tokens)
    cache = inputs.gated_delta_cache(weights, tokens + 1)
    stock_cache, stock_qkvz = (cache.conv.clone(), cache.state.clone()), qkvz.clone()
    slots = 1 + torch.arange(tokens, dtype=torch.int32, device=qkvz.device)
    requests = Requests(slots[:, None])

    def stock() -> torch.Tensor:
        get_forward_context().attn_metadata[layer.prefix] = decode_metadata(slots)
        with mock.patch.dict(vars(layer), kv_cache=stock_cache, use_replayssm=False):
            return stock_gated_delta(layer, stock_qkvz, ba)

    def reference() -> torch.Tensor:
        exact = Cache(cache.conv.clone(), cache.state.double())
        return gated_delta_reference(qkvz, ba, weights, exact, requests)

    return Case(
        stock,
        lambda: gated_delta_decode(qkvz, ba, weights, cache, requests, read_state_early=True),
        reference,
        2 * tokens * cache.state[0].nbytes,
    )


def stock_gated_delta(layer: Any, qkvz: torch.Tensor, ba: torch.Tensor) -> torch.Tensor:
    """Stock's way from the projections to the normed output."""
    from vllm.models.qwen3_5.common.fused_gdn_gated_norm import fused_gdn_gated_rms_norm

    mixed, gate = qkvz.tensor_split([layer.conv1d.weight.shape[0]], -1)
    out, heads = torch.empty_like(gate), gate.shape[1] // HEAD
    layer._forward_core(mixed, *layer.split_ba(ba), out.view(-1, heads, HEAD))
    norm = layer.norm
    fused_gdn_gated_rms_norm(out, gate, norm.weight, out, norm.eps, heads, HEAD, True, "silu")
    return out


def decode_metadata(slots: torch.Tensor) -> GDNAttentionMetadata:
    tokens = len(slots)
    return GDNAttentionMetadata(
        0, 0, tokens, tokens, 0, 0, tokens, non_spec_state_indices_tensor=slots
    )


# For each row of the report: the end of its layers' names, and how to set one up.
KINDS: dict[str, tuple[str, Callable[[Any, int], Case]]] = {
    "MoE block": (".mlp.experts", moe_case),
    "gated delta": (".linear_attn", gated_delta_case),
    "input projection": (".in_proj_qkvz", linear_case),
    "output projection": (".out_proj", linear_case),
    "norm": (".post_attention_layernorm", norm_case),
}
