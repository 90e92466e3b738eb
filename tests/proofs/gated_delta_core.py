"""The core of 0.22.1's gated-delta layer, with its metadata builder and its Triton kernels."""

from dataclasses import dataclass
from types import SimpleNamespace

import torch
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadataBuilder
from vllm.v1.kv_cache_interface import MambaSpec

from tests.proofs.graph_configs import graph_config

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HEAD, TAPS, SLOTS = 16, 4, 16
CHANNELS = 3 * HEAD


@dataclass
class Row:
    """A request's part of a batch. Its state is in `slot`, and its drafts' in the slots after."""

    slot: int
    tokens: int
    computed: int
    prefilling: bool = False
    drafts: int = -1

    def inputs(self) -> torch.Tensor:
        """q, k, v, b and a for each token, the same in any batch."""
        generator = torch.Generator().manual_seed(self.slot)
        return torch.randn(self.tokens, CHANNELS + 2, generator=generator).to(DEVICE)


def delta_rule(*, q, k, v, g, beta, initial_state, cu_seqlens, **_):
    """Stands in for the chunked prefill kernel, which needs a GPU. One head."""
    output, states = torch.empty_like(v), initial_state.clone()
    for state, start, end in zip(states[:, 0], cu_seqlens[:-1], cu_seqlens[1:], strict=True):
        for token in ((0, position, 0) for position in range(start, end)):
            state *= g[token].exp()
            state += torch.outer(beta[token] * (v[token] - state @ k[token]), k[token])
            output[token] = state @ q[token] * HEAD**-0.5
    return output, states


class Core:
    """One head, with no projections. Every slot starts with what an earlier request left."""

    def __init__(self, drafts: int = 0):
        self.drafts, self.config = drafts, graph_config(1 + drafts)
        self.config.model_config = SimpleNamespace(hf_config=None)
        if drafts:
            self.config.speculative_config = SimpleNamespace(
                num_speculative_tokens=drafts, parallel_drafting=False
            )
        spec = MambaSpec(block_size=256, shapes=(), dtypes=())
        self.builder = GDNAttentionMetadataBuilder(spec, ["layer"], self.config, DEVICE)

        torch.manual_seed(0)
        self.layer = object.__new__(QwenGatedDeltaNetAttention)
        torch.nn.Module.__init__(self.layer)
        with DEVICE:
            vars(self.layer).update(
                dict.fromkeys(("head_k_dim", "head_v_dim", "key_dim", "value_dim"), HEAD),
                prefix="layer",
                tp_size=1,
                num_k_heads=1,
                activation="silu",
                enable_packed_recurrent_decode=True,
                conv1d=SimpleNamespace(weight=torch.randn(CHANNELS, 1, TAPS), bias=None),
                A_log=torch.tensor([-1.0]),
                dt_bias=torch.zeros(1),
                chunk_gated_delta_rule=delta_rule,
                kv_cache=(
                    torch.randn(SLOTS, TAPS - 1 + drafts, CHANNELS),
                    torch.randn(SLOTS, 1, HEAD, HEAD),
                ),
            )

    def metadata(self, rows: list[Row]):
        def column(values, device=DEVICE):
            return torch.tensor(list(values), dtype=torch.int32, device=device)

        starts = column([0, *(row.tokens for row in rows)], "cpu").cumsum(0, dtype=torch.int32)
        lengths = column(row.computed + row.tokens for row in rows)
        common = CommonAttentionMetadata(
            query_start_loc=starts.to(DEVICE),
            query_start_loc_cpu=starts,
            seq_lens=lengths,
            seq_lens_cpu_upper_bound=lengths.cpu(),
            num_reqs=len(rows),
            num_actual_tokens=int(starts[-1]),
            max_query_len=max(row.tokens for row in rows),
            max_seq_len=int(lengths.max()),
            block_table_tensor=column([r.slot + i for i in range(1 + self.drafts)] for r in rows),
            slot_mapping=None,
            is_prefilling=torch.tensor([row.prefilling for row in rows]),
        )
        accepted, drafts = column(1 for _ in rows), column((row.drafts for row in rows), "cpu")
        return self.builder.build(0, common, accepted, drafts)

    def step(self, *rows: Row) -> tuple[torch.Tensor, ...]:
        """The output of each row."""
        inputs = torch.cat([row.inputs() for row in rows])
        qkv, b, a = (part.contiguous() for part in inputs.split([CHANNELS, 1, 1], 1))
        output = torch.full((len(inputs), 1, HEAD), torch.nan, device=DEVICE)
        with set_forward_context({"layer": self.metadata(list(rows))}, self.config):
            self.layer._forward_core(qkv, b, a, output)
        return output.split([row.tokens for row in rows])
