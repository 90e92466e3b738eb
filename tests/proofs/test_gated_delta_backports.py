"""The gated-delta layer: a request's result depends on its own tokens and state alone."""

import pytest

pytestmark = pytest.mark.vllm


@pytest.fixture(autouse=True)
def interpretable_kernels(monkeypatch):
    """Two things that these kernels do work only when Triton compiles them."""
    import torch
    from vllm.model_executor.layers.fla.ops import fused_recurrent
    from vllm.model_executor.layers.mamba.ops import causal_conv1d

    if torch.cuda.is_available():
        return
    # The module binds tl.exp before the interpreter swaps it.
    monkeypatch.setattr(fused_recurrent, "exp", lambda x: fused_recurrent.tl.exp(x))
    # The grid function overwrites arguments that the interpreter has already converted.
    kernel = causal_conv1d._causal_conv1d_fwd_kernel
    run = kernel.run
    monkeypatch.setattr(
        kernel, "run", lambda *a, grid, **k: run(*a, grid=lambda meta: grid(dict(meta)), **k)
    )


@pytest.mark.parametrize("beside_a_decode", [False, True])
def test_a_one_token_prompt_starts_from_no_state(beside_a_decode):
    import torch

    from tests.proofs.gated_delta_core import Core, Row

    prompt = Row(slot=3, tokens=1, computed=0, prefilling=True)
    decodes = [Row(slot=1, tokens=1, computed=7)] * beside_a_decode
    recycled, clean = Core(), Core()
    for cache in clean.layer.kv_cache:
        cache[prompt.slot] = 0
    outputs = recycled.step(*decodes, prompt)
    # On a clean slot, the decode kernels give the right answer for every row.
    prompt.prefilling = False
    torch.testing.assert_close(outputs, clean.step(*decodes, prompt))
    torch.testing.assert_close(recycled.layer.kv_cache, clean.layer.kv_cache)


def test_rows_with_state_and_captured_rows_stay_decodes():
    from tests.proofs.gated_delta_core import Core, Row

    last_chunk = Row(slot=1, tokens=1, computed=64, prefilling=True)
    captured, padded = Row(slot=0, tokens=1, computed=0), Row(slot=0, tokens=0, computed=0)
    metadata = Core().metadata([last_chunk, captured, padded])
    assert (metadata.num_decodes, metadata.num_prefills) == (3, 0)


def test_a_decode_graph_replayed_for_a_first_token_finds_no_stale_slots():
    from tests.proofs.gated_delta_core import Core, Row

    core = Core()
    slots_in_graph = core.metadata(
        [Row(slot=5, tokens=1, computed=7)]
    ).non_spec_state_indices_tensor
    core.metadata([Row(slot=0, tokens=1, computed=0, prefilling=True)])
    assert slots_in_graph.tolist() == [0]


def test_draft_tokens_get_their_own_gates_in_a_mixed_batch():
    import torch

    from tests.proofs.gated_delta_core import Core, Row

    drafted = Row(slot=5, tokens=3, computed=9, drafts=2)
    mixed, alone = Core(drafts=2), Core(drafts=2)
    _, output = mixed.step(Row(slot=1, tokens=1, computed=7), drafted)
    torch.testing.assert_close(output, alone.step(drafted)[0])
    torch.testing.assert_close(mixed.layer.kv_cache[1][5:], alone.layer.kv_cache[1][5:])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_decode_keeps_beta_in_float32(dtype):
    import torch
    from vllm.model_executor.layers.fla.ops import fused_recurrent_gated_delta_rule_packed_decode

    from tests.proofs.gated_delta_core import DEVICE, HEAD

    torch.manual_seed(0)
    with DEVICE:
        qkv = torch.randn(1, 3 * HEAD).to(getattr(torch, dtype))
        a, b, output = qkv.new_zeros(1, 1), qkv.new_full((1, 1), 0.5), qkv.new_empty(1, 1, 1, HEAD)
        state, zero, slot = torch.zeros(2, 1, HEAD, HEAD), torch.zeros(1), torch.tensor([1]).int()
    fused_recurrent_gated_delta_rule_packed_decode(qkv, a, b, zero, zero, 1.0, state, output, slot)
    _, key, value = qkv[0].float().chunk(3)
    torch.testing.assert_close(state[1, 0], b.float().sigmoid() * torch.outer(value, key))
