"""Our operator on batches as 0.22.1 describes them, and when the graph goes without it."""

import pytest

from tests.adapters.test_gated_delta_prefill import SLOTS, one_by_one

pytestmark = pytest.mark.vllm("0.22.1")


# Each row: its blocks, its tokens, the tokens before them, and with drafts those accepted.
@pytest.mark.parametrize(
    ("rows", "drafts"),
    [
        ([([3], 1), ([1], 70, 9)], 0),
        ([([3], 1, 5), ([2], 1, 7), ([4], 1), ([5], 1, 3), ([1], 66, 9)], 0),
        ([([3], 1, 5), ([2], 1, 7)], 0),
        ([([1, 2, 3], 3, 9, 2), ([4, 5, 6], 1, 9, 3)], 2),
        ([([1, 2, 3], 1, 9, 3), ([4, 5, 6], 1, 4), ([7, 8, 9], 3, 9, 2), ([10, 11, 12], 70)], 2),
    ],
    ids=["prompts", "mixed", "decode", "drafts", "prompts among drafts"],
)
def test_a_padded_batch_matches_the_references(built, bind, rows, drafts):
    import torch
    from vllm.forward_context import set_forward_context
    from vllm.utils.torch_utils import _encode_layer_name

    from scripts.harness import inputs
    from scripts.harness.standalone import Row, gated_delta_batch
    from tests.kernels.test_gated_delta_prefill import assert_caches_close, assert_outputs_close
    from vllm_graft.adapters.gated_delta import weights_of

    bind()
    rows, layers = (
        [Row(*row) for row in rows],
        [each.linear_attn for each in built.model.layers[:2]],
    )
    batch = gated_delta_batch(built.config, torch.device("cpu"), rows, drafts=drafts)
    for layer in layers:  # As in the engine, they share the batch.
        cache = inputs.gated_delta_cache(weights_of(layer), SLOTS, drafts=2)
        layer.kv_cache = (cache.conv, cache.state)
        qkvz, ba = inputs.gated_delta_inputs(weights_of(layer), batch.num_actual_tokens + 3)
        qkvz[-3:], ba[-3:] = torch.nan, torch.nan
        with torch.no_grad(), set_forward_context({layer.prefix: batch}, built.config):
            expected, exact = one_by_one(layer, qkvz, ba, rows, None)
            out = torch.full_like(expected, torch.nan, dtype=torch.bfloat16)
            torch.ops.vllm.graft_gated_delta(qkvz, ba, out, _encode_layer_name(layer.prefix))
        assert_outputs_close(out, expected)
        assert_caches_close(cache, exact)


def test_graphs_end_at_our_operator_and_are_cached_apart_from_stocks(built, bind):
    import torch
    from vllm.compilation.partition_rules import should_split

    stocks_key = built.config.compute_hash()
    bind()
    call = torch.fx.Graph().call_function(torch.ops.vllm.graft_gated_delta)
    assert should_split(call, built.config.compilation_config.splitting_ops)
    assert built.config.compute_hash() != stocks_key


def test_a_profiling_run_gives_zeros_and_tunes_none_of_stocks_kernels(built, bind, monkeypatch):
    import torch
    from vllm.forward_context import set_forward_context

    bind()
    layer, out = built.first.linear_attn, torch.full((4, 256), torch.nan, dtype=torch.bfloat16)
    monkeypatch.setattr(layer.in_proj_ba, "cpu_linear", torch.nn.functional.linear, raising=False)
    with torch.no_grad(), set_forward_context(None, built.config):
        layer(torch.ones_like(out), out)
    assert not out.any() and not layer._prefill_kernels_warmed_up


@pytest.mark.parametrize(
    ("chosen", "has_flashinfer", "is_ours"),
    [("auto", False, True), ("auto", True, False), ("triton", False, False)],
)
def test_a_chosen_back_end_or_flashinfer_with_few_heads_keeps_stocks_graph(
    built, bind, monkeypatch, chosen, has_flashinfer, is_ours
):
    from vllm_graft.adapters import gated_delta_prefill

    layer = built.first.linear_attn
    monkeypatch.setattr(layer, "gdn_prefill_backend", "flashinfer")
    monkeypatch.setattr(gated_delta_prefill, "has_flashinfer", lambda: has_flashinfer)
    monkeypatch.setattr(built.config.scheduler_config, "max_num_batched_tokens", 8192)
    monkeypatch.setitem(built.config.additional_config, "gdn_prefill_backend", chosen)
    bind()
    assert (layer._forward_method != layer.forward_cuda) == is_ours
    assert bool(built.config.compilation_config.splitting_ops) == is_ours
    assert built.model.graft_chained
