"""Batches with prompts, as vLLM's builder describes them, through its layer with our kernels."""

import copy

import pytest

pytestmark = pytest.mark.vllm

SLOTS = 16


@pytest.fixture
def layer(decoder):
    from scripts.harness import inputs
    from vllm_graft.adapters import gated_delta, gated_delta_prefill, linear

    layer = decoder.layer.linear_attn
    linear.bind(layer.in_proj_qkvz, decoder.config)
    linear.bind(layer.out_proj, decoder.config)
    gated_delta.bind(layer, decoder.config)
    gated_delta_prefill.bind(layer, decoder.config)
    cache = inputs.gated_delta_cache(gated_delta.weights_of(layer), SLOTS, drafts=2)
    layer.kv_cache = (cache.conv, cache.state)
    return layer


def batch_of(layer, rows, **options):
    import torch

    from scripts.harness.standalone import Row, gated_delta_batch

    rows = [Row(*row) for row in rows]
    return rows, gated_delta_batch(layer.vllm_config, torch.device("cpu"), rows, **options)


def context(layer, batch, **options):
    from vllm.forward_context import set_forward_context

    return set_forward_context(batch and {layer.prefix: batch}, layer.vllm_config, **options)


def one_by_one(layer, qkvz, ba, rows, block_size):
    """The references' output and cache, worked out from the rows and not from vLLM's batch."""
    import torch

    from scripts.harness.inputs import gated_delta_sequences
    from tests.kernels.test_gated_delta import exact_copy, requests_on
    from vllm_graft.adapters.gated_delta import weights_of
    from vllm_graft.kernels.gated_delta import reference
    from vllm_graft.kernels.gated_delta.layer import Cache

    weights, cache, cpu = weights_of(layer), exact_copy(Cache(*layer.kv_cache)), qkvz.device
    out, first = torch.zeros(len(qkvz), weights.value_heads * 128).double(), 0

    def prefill(own, slot, resumes):
        sequences = gated_delta_sequences(cpu, [own.stop - own.start], resumes)
        sequences.slots[0] = slot
        return reference.gated_delta_prefill_reference(
            qkvz[own], ba[own], weights, cache, sequences
        )

    for row in rows:
        own = slice(first, first := first + row.tokens)
        block = (row.computed + row.tokens - 1) // block_size if block_size else 0
        if row.accepted:
            request = requests_on(cpu, [row.blocks[block:][:3]], [0, row.tokens], [row.accepted])
            out[own] = reference.gated_delta_reference(qkvz[own], ba[own], weights, cache, request)
            continue
        if block and not row.computed:  # The last whole block is kept for later prompts.
            prefill(slice(own.start, own.start + block * block_size), row.blocks[block - 1], False)
        out[own] = prefill(own, row.blocks[block], bool(row.computed))
    return out, cache


# Each row: its blocks, its tokens, the tokens before them, and with drafts those accepted.
@pytest.mark.parametrize(
    ("rows", "options"),
    [
        ([([3], 1), ([1], 70, 9)], {}),
        ([([3], 1, 5), ([2], 1, 7), ([4], 1), ([1], 66, 9)], {}),
        ([([3], 1, 5), ([2], 1, 7)], {}),
        ([([3, 0, 0], 1, 5), ([1, 2, 4], 140), ([5, 0, 0], 9)], {"block_size": 64}),
        ([([1, 2, 3], 3, 9, 2), ([4, 5, 6], 1, 9, 3)], {"drafts": 2}),
        (
            [
                ([1, 2, 3, 0], 1, 9, 3),
                ([4, 5, 6, 0], 2),
                ([7, 8, 9, 0], 3, 9, 2),
                ([10, 11, 12, 13], 70),
            ],
            {"drafts": 2, "block_size": 64},
        ),
    ],
    ids=["prompts", "mixed", "decode", "checkpoint", "drafts", "prompts among drafts"],
)
def test_a_padded_batch_matches_the_references(layer, rows, options):
    import torch

    from scripts.harness.inputs import gated_delta_inputs
    from tests.kernels.test_gated_delta_prefill import assert_caches_close, assert_outputs_close
    from vllm_graft.adapters.gated_delta import weights_of
    from vllm_graft.adapters.gated_delta_prefill import mix
    from vllm_graft.kernels.gated_delta.layer import Cache

    rows, batch = batch_of(layer, rows, **options)
    assert (batch.checkpoint is not None) == ("block_size" in options)
    qkvz, ba = gated_delta_inputs(weights_of(layer), batch.num_actual_tokens + 3)
    qkvz[-3:], ba[-3:] = torch.nan, torch.nan
    with torch.no_grad(), context(layer, batch):
        expected, exact = one_by_one(layer, qkvz, ba, rows, options.get("block_size"))
        out = torch.full_like(expected, torch.nan, dtype=torch.bfloat16)
        mix(layer, qkvz, ba, out)
    assert_outputs_close(out, expected)
    assert_caches_close(Cache(*layer.kv_cache), exact)


@pytest.mark.vllm(">=0.36.0")
def test_both_of_the_schedulers_checkpoints_are_stored(layer):
    import torch

    from scripts.harness.inputs import gated_delta_inputs
    from vllm_graft.adapters.gated_delta import weights_of
    from vllm_graft.adapters.gated_delta_prefill import mix

    def run(rows, inputs, **options):
        _, batch = batch_of(layer, rows, block_size=256, **options)
        with torch.no_grad(), context(layer, batch):
            mix(layer, *inputs, inputs[0].new_empty(len(inputs[0]), inputs[1].shape[1] * 64))

    assert layer.exports_block_checkpoint
    inputs = gated_delta_inputs(weights_of(layer), 131)
    run([([1], 1, 5), ([2], 130)], inputs, checkpoints={1: (128, 3, 64, 4)})
    conv, state = layer.kv_cache
    for tokens, slot in ((128, 3), (64, 4)):
        run([([5], tokens)], [part[1 : 1 + tokens] for part in inputs])
        assert torch.equal(state[slot], state[5])
        assert torch.equal(conv[slot, :3], conv[5, :3])


def test_a_piecewise_graph_breaks_for_each_batch_anew(layer, monkeypatch):
    import torch
    from vllm.compilation import breakable_cudagraph as graphs
    from vllm.config import CUDAGraphMode

    from scripts.harness.inputs import activations

    class Capture(graphs.BreakableCUDAGraphCapture):
        """Without a GPU, what lies between the breaks just runs, once."""

        def _begin_segment(self):
            self._capturing = True

        def _end_segment(self):
            self._capturing = False

    monkeypatch.setattr(graphs, "weak_ref_tensor", lambda argument: argument)
    x, piecewise = activations("cpu", 8, 256), {"cudagraph_runtime_mode": CUDAGraphMode.PIECEWISE}
    with context(layer, batch_of(layer, [([0], 1, 4)])[1], **piecewise), Capture() as capture:
        layer.forward_cuda(x)
    assert capture.num_eager_breaks == 1

    _, batch = batch_of(layer, [([1], 1, 4), ([2], 6)])
    eager = copy.copy(layer)
    eager.kv_cache, before = copy.deepcopy(layer.kv_cache), layer.kv_cache[1].clone()
    with context(layer, batch, **piecewise):
        capture.replay()
    with context(layer, batch):
        out = eager.forward_cuda(x)
    assert out[:7].any(1).all() and not out[7].any()
    assert not torch.equal(layer.kv_cache[1], before)
    assert all(map(torch.equal, layer.kv_cache, eager.kv_cache))


def test_stock_compiles_nothing_for_our_layers(layer):
    import torch
    from vllm.model_executor.warmup import qwen_triton_warmup

    with context(layer, None):
        assert not layer.forward_cuda(torch.ones(4, 256, dtype=torch.bfloat16)).any()
    assert not layer._prefill_kernels_warmed_up
    assert qwen_triton_warmup._qwen_gdn_warmup_config({"layer": layer}) is None
    layer.graft_kernel = None
    assert qwen_triton_warmup._qwen_gdn_warmup_config({"layer": layer}) is not None


def test_a_chosen_back_end_keeps_its_prefills(layer, monkeypatch):
    from vllm_graft.adapters import gated_delta_prefill

    assert gated_delta_prefill.covers("linear_attn", layer)
    monkeypatch.setitem(layer.vllm_config.additional_config, "gdn_prefill_backend", "triton")
    assert not gated_delta_prefill.covers("linear_attn", layer)


@pytest.mark.parametrize("installed", [False, True])
def test_flashinfer_keeps_long_prefills_with_few_heads(layer, monkeypatch, installed):
    import torch

    from vllm_graft.adapters import gated_delta_prefill

    monkeypatch.setattr(layer, "gdn_prefill_backend", "flashinfer")
    monkeypatch.setattr(layer.vllm_config.scheduler_config, "max_num_batched_tokens", 8192)
    monkeypatch.setattr(gated_delta_prefill, "has_flashinfer", lambda: installed)
    gated_delta_prefill.bind(layer, layer.vllm_config)
    assert gated_delta_prefill.takes_every_batch(layer) != installed
    if installed:
        with context(layer, None):
            assert layer.graft_kernel(layer, torch.empty(8192, 256)) is None
