"""Triton decode attention on a batch with a row that has no keys. Interpreted without a GPU."""

import inspect

import pytest

pytestmark = pytest.mark.vllm

HEADS, HEAD_SIZE, KEYS, SPLITS = 4, 32, 8, 2


def attend(kv_heads: int, window: int | None = None):
    """Output and LSE for lengths [KEYS, 0], then PyTorch's for the first row."""
    import torch
    from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd

    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        query = torch.randn(2, HEADS, HEAD_SIZE)
        keys, values = torch.randn(2, KEYS, kv_heads, HEAD_SIZE)
        pages = torch.arange(KEYS, dtype=torch.int32).repeat(2, 1)
        lengths = torch.tensor([KEYS, 0], dtype=torch.int32)
        output = torch.full_like(query, torch.nan)
        lse = torch.full((2, HEADS), torch.nan)
        partials = torch.full((2, HEADS, SPLITS, HEAD_SIZE + 1), torch.nan)
    scale = HEAD_SIZE**-0.5
    tensors = (query, keys, values, output, lse, pages, lengths, partials)
    decode_attention_fwd(*tensors, SPLITS, scale, **({"sliding_window": window} if window else {}))

    keys, values = (
        cache[-(window or KEYS) :].repeat_interleave(HEADS // kv_heads, 1)
        for cache in (keys, values)
    )
    scores = torch.einsum("hd,khd->hk", query[0], keys) * scale
    return output, lse, torch.einsum("hk,khd->hd", scores.softmax(-1), values), scores.logsumexp(-1)


@pytest.mark.parametrize("kv_heads", [HEADS, 1])
def test_empty_row_gives_zero_output(kv_heads):
    check_empty_row(kv_heads)


@pytest.mark.parametrize("kv_heads", [HEADS, 1])
def test_with_a_sliding_window_too(kv_heads):
    from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd

    if "sliding_window" not in inspect.signature(decode_attention_fwd).parameters:
        pytest.skip("this vLLM's decode attention has no sliding window")
    check_empty_row(kv_heads, window=4)


def check_empty_row(kv_heads: int, window: int | None = None):
    output, lse, _, _ = attend(kv_heads, window)
    assert output[1].eq(0).all()
    assert lse[1].isneginf().all()


@pytest.mark.parametrize("kv_heads", [HEADS, 1])
def test_the_row_beside_it_is_right(kv_heads):
    output, lse, expected_output, expected_lse = attend(kv_heads)
    # Wide enough for the TF32 products of a GPU.
    assert output[0].allclose(expected_output, atol=1e-2)
    assert lse[0].allclose(expected_lse, atol=1e-2)
