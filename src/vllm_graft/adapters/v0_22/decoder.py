"""A decoder layer as one chain of our kernels, wherever its Python runs on a small batch.

Stock leaves the norms, the rotation, the gates and the copy of each block's output for Inductor to
fuse. Without it they are dozens of launches, so a model takes all of these kernels or none.
"""

from typing import Any

import torch

from vllm_graft.adapters import gated_delta, norm
from vllm_graft.adapters.dispatch import offer_calls
from vllm_graft.adapters.graft import Symbol, note_launch
from vllm_graft.kernels.heads.launcher import HEAD, Heads, gate_heads, rotate_heads
from vllm_graft.kernels.library import require
from vllm_graft.kernels.norm.launcher import add_norm, check_norm

KERNEL = "the chain of gated-delta, head and norm kernels"
MAX_TOKENS = norm.MAX_TOKENS
BATCHES = f"for decode steps of up to {MAX_TOKENS} tokens"

_BACKBONE = Symbol("vllm.model_executor.models.qwen3_5:Qwen3_5Model", uses="layers norm")
_LAYER = Symbol(
    "vllm.model_executor.models.qwen3_5:Qwen3_5DecoderLayer",
    wraps="forward",
    uses="input_layernorm layer_scale layer_type linear_attn mlp post_attention_layernorm "
    "self_attn",
)
_NORM = Symbol(
    "vllm.model_executor.layers.layernorm:GemmaRMSNorm",
    wraps="forward",
    uses="variance_epsilon weight",
)
_ROTARY = Symbol(
    "vllm.model_executor.layers.rotary_embedding.mrope:MRotaryEmbedding",
    uses="is_neox_style mrope_interleaved mrope_section",
)
_COMPILATION_MODE = Symbol(
    "vllm.config.compilation:CompilationMode", uses="NONE STOCK_TORCH_COMPILE"
)
_READS = (
    Symbol(
        "vllm.model_executor.models.qwen3_next:Qwen3NextAttention",
        uses="attn attn_output_gate forward k_norm num_heads num_kv_heads o_proj q_norm qkv_proj "
        "rotary_emb",
    ),
    Symbol("vllm.config.compilation:PassConfig", uses="enable_sp"),
    Symbol("vllm.config.vllm:VllmConfig", uses="use_v2_model_runner"),
)


def is_backbone(module: Any) -> bool:
    """Not the MTP drafter's, which has no full graph and so always runs compiled."""
    return _BACKBONE.is_type_of(module)


def is_meant_for(config: Any) -> bool:
    return True


def covers(name: str, layer: Any) -> bool:
    return _LAYER.is_type_of(layer)


def check_backbone(backbone: Any, config: Any) -> None:
    _check_compilation(config)
    for layer in filter(lambda layer: covers("", layer), backbone.layers):
        require(not layer.layer_scale, "the layers scale their outputs")
        check_norm(layer.input_layernorm.weight)
        if layer.layer_type == "linear_attention":
            require(
                gated_delta.covers("", layer.linear_attn), "the gated-delta layer is substituted"
            )
            gated_delta.check_layer(layer.linear_attn, config)
        else:
            heads_of(layer.self_attn)


def _check_compilation(config: Any) -> None:
    compilation = config.compilation_config
    if compilation.mode == _COMPILATION_MODE.value.NONE:
        return
    require(
        compilation.mode != _COMPILATION_MODE.value.STOCK_TORCH_COMPILE,
        "torch.compile wraps the whole model",
    )
    require(
        compilation.cudagraph_mode.decode_mode() == gated_delta.GRAPH_MODE.value.FULL,
        "torch.compile is on, and decode has no full CUDA graphs",
    )
    require(not config.use_v2_model_runner, "torch.compile is on with Model Runner V2")
    require(not compilation.pass_config.enable_sp, "the compiled graph is sequence-parallel")


def bind_backbone(backbone: Any) -> None:
    backbone.graft_chained = True
    if hasattr(backbone.norm, "weight"):  # Only the last pipeline stage has it.
        norm.offer_norm(_NORM, backbone.norm)


def bind(layer: Any, config: Any) -> None:
    offer_calls(_LAYER, "forward")
    layer.graft_kernel = _forward


def heads_of(attention: Any) -> Heads:
    rotary = attention.rotary_emb
    require(attention.attn_output_gate, "attention has no output gate")
    require(
        _ROTARY.is_type_of(rotary) and rotary.mrope_interleaved and rotary.is_neox_style,
        "the rotary embedding is not Qwen3.5's",
    )
    return Heads(
        queries=attention.num_heads,
        keys=attention.num_kv_heads,
        query_gain=attention.q_norm.weight,
        key_gain=attention.k_norm.weight,
        epsilon=attention.q_norm.variance_epsilon,
        angles=rotary.cos_sin_cache,
        sections=tuple(rotary.mrope_section),
    )


def _forward(
    layer: Any, hidden_states: torch.Tensor, residual: torch.Tensor | None, positions: Any = None
) -> tuple[torch.Tensor, torch.Tensor] | None:
    if not 0 < len(hidden_states) <= MAX_TOKENS:
        return None
    if residual is None:
        residual = torch.zeros_like(hidden_states)
    x = _add_norm(layer.input_layernorm, hidden_states, residual)
    note_launch(KERNEL, layer)
    if layer.layer_type == "linear_attention":
        x = _gated_delta(layer.linear_attn, x)
    else:
        x = _attention(layer.self_attn, x, positions)
    return layer.mlp(_add_norm(layer.post_attention_layernorm, x, residual)), residual


def _add_norm(layer: Any, x: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
    return add_norm(x, residual, layer.weight, layer.variance_epsilon)


def _gated_delta(layer: Any, x: torch.Tensor) -> torch.Tensor:
    out = gated_delta.decode(layer, x)
    if out is None:
        out = torch.empty_like(x)
        layer(x, out)
    return out


def _attention(layer: Any, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    heads, (qkv, _) = heads_of(layer), layer.qkv_proj(x)
    attended = layer.attn(*rotate_heads(qkv, positions, heads), qkv[:, -heads.keys * HEAD :])
    return layer.o_proj(gate_heads(attended, qkv, heads))[0]
