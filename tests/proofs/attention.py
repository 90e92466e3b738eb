"""vLLM's unified Triton attention on its split-KV path, with a reference in PyTorch."""

from tests.proofs.support import torch


class SplitAttention:
    """Row i of a batch has its keys in block i. The scratch buffers outlive a step."""

    HEADS, SIZE, BLOCK, SEGMENTS = 2, 32, 32, 2

    def __init__(self, rows: int, tokens: int):
        self.keys, self.values = torch.randn(2, rows, self.BLOCK, 1, self.SIZE)
        self.blocks = torch.arange(rows, dtype=torch.int32)[:, None]
        self.scratch = {
            f"softmax_segm_{name}": torch.full(
                (tokens, self.HEADS, self.SEGMENTS, *tail), torch.nan
            )
            for name, tail in {"output": [self.SIZE], "max": [], "expsum": []}.items()
        }

    def step(self, query, starts, key_counts):
        """For rows of at most one query token."""
        from vllm.v1.attention.ops.triton_unified_attention import unified_attention

        output = torch.full_like(query, torch.nan)
        unified_attention(
            *(query, self.keys, self.values, output),
            cu_seqlens_q=starts,
            max_seqlen_q=1,
            seqused_k=key_counts,
            max_seqlen_k=self.BLOCK,
            softmax_scale=self.SIZE**-0.5,
            causal=True,
            window_size=(-1, -1),
            block_table=self.blocks,
            softcap=0,
            **dict.fromkeys(("q_descale", "k_descale", "v_descale")),
            seq_threshold_3D=len(self.blocks),
            num_par_softmax_segments=self.SEGMENTS,
            **self.scratch,
        )
        return output

    def assert_right(self, output, query, row: int, key_count: int):
        keys, values = (cache[row, :key_count, 0] for cache in (self.keys, self.values))
        expected = (query[row] @ keys.T * self.SIZE**-0.5).softmax(-1) @ values
        # Wide enough for the TF32 products of a GPU.
        torch.testing.assert_close(output[row], expected, atol=1e-2, rtol=0)
