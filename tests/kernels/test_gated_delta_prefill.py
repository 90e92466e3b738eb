import dataclasses

import pytest
import torch

from scripts.harness.inputs import (
    gated_delta_cache,
    gated_delta_inputs,
    gated_delta_sequences,
    gated_delta_weights,
)
from tests.kernels.checks import ONE_ROUNDING, assert_rows_close, captured
from tests.kernels.test_gated_delta import exact_copy, requests_on
from vllm_graft.kernels.gated_delta.launcher import gated_delta_decode
from vllm_graft.kernels.gated_delta.layer import Cache, Checkpoints
from vllm_graft.kernels.gated_delta.prefill import gated_delta_prefill
from vllm_graft.kernels.gated_delta.reference import (
    gated_delta_prefill_reference,
    gated_delta_reference,
)
from vllm_graft.kernels.library import Unsupported

# Ten values on a result's way are rounded to BF16: q, k, v, S, T, P, U's two factors, U and O.
# Their errors are independent, and on average under half of the worst: 10 ** 0.5 / 2.
ROUNDINGS = 2
ROUNDINGS_IN_ONE_ROW = 10
DECAYS = {"weak": -12.0, "strong": 5.0}


def integers(device, *values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def assert_outputs_close(out, expected):
    """A query at right angles to its keys gives a small row, whose error is an ordinary row's."""
    sizes, errors = expected.norm(dim=1), (out - expected).norm(dim=1)
    assert (errors <= ROUNDINGS_IN_ONE_ROW * ONE_ROUNDING * sizes.clamp(min=sizes.mean())).all()
    assert not out[sizes == 0].any()
    assert_rows_close(out.flatten(), expected.flatten(), ROUNDINGS)


def assert_caches_close(cache, exact):
    assert torch.equal(cache.conv, exact.conv)
    assert_rows_close(cache.state.flatten(2), exact.state.flatten(2), ROUNDINGS)


def check_prefill(weights, cache, sequences, inputs):
    exact = exact_copy(cache)
    out = gated_delta_prefill(*inputs, weights, cache, sequences)
    assert_outputs_close(out, gated_delta_prefill_reference(*inputs, weights, exact, sequences))
    assert_caches_close(cache, exact)
    return exact


def check_lengths(weights, lengths, resumes=True):
    sequences = gated_delta_sequences(weights.conv.device, lengths, resumes)
    cache = gated_delta_cache(weights, len(lengths) + 1)
    return cache, check_prefill(
        weights, cache, sequences, gated_delta_inputs(weights, sum(lengths))
    )


def check_prefill_then_decode(device, length, decay):
    weights = gated_delta_weights(device, 1, 1 if device.type == "cpu" else 4)
    weights.a_log.fill_(DECAYS[decay])
    cache, exact = check_lengths(weights, [length], resumes=False)
    for _ in range(2):
        inputs, request = gated_delta_inputs(weights, 1), requests_on(device, [[1]])
        out = gated_delta_decode(*inputs, weights, cache, request)
        assert_rows_close(out, gated_delta_reference(*inputs, weights, exact, request), ROUNDINGS)
    assert_caches_close(cache, exact)


@pytest.mark.parametrize("decay", DECAYS)
@pytest.mark.parametrize("length", [1, 63, 64, 65])
def test_prefill_then_decode_matches_the_reference(device, length, decay):
    check_prefill_then_decode(device, length, decay)


@pytest.mark.gpu
@pytest.mark.parametrize("decay", DECAYS)
def test_a_long_prefill_then_decode_matches_the_reference(cuda, decay):
    check_prefill_then_decode(cuda, 32768, decay)


@pytest.mark.parametrize(("key_heads", "value_heads"), [(2, 4), (1, 3), (1, 5)])
def test_value_heads_share_a_key_head(device, key_heads, value_heads):
    check_lengths(gated_delta_weights(device, key_heads, value_heads), [70])


def test_packed_sequences_with_and_without_states(device):
    weights = gated_delta_weights(device, 1, 1)
    lengths = [2, 0, 290, 1, 64, 5, 0]
    sequences = gated_delta_sequences(device, lengths, resumes=True)
    sequences.resumes[3:5] = False
    sequences.slots[5] = 0
    inputs = gated_delta_inputs(weights, sum(lengths))
    check_prefill(weights, gated_delta_cache(weights, 8, drafts=2), sequences, inputs)


def test_a_fresh_sequence_never_reads_its_slot(device):
    weights = gated_delta_weights(device, 1, 1)
    cache = gated_delta_cache(weights, 2)
    cache.conv[1], cache.state[1] = torch.nan, torch.nan
    sequences = gated_delta_sequences(device, [40])
    check_prefill(weights, cache, sequences, gated_delta_inputs(weights, 40))


def test_checkpoints_hold_the_states_of_their_prefixes(device):
    weights = gated_delta_weights(device, 1, 2)
    sequences = dataclasses.replace(
        gated_delta_sequences(device, [3, 130, 65], resumes=True),
        checkpoints=Checkpoints(integers(device, 0, 128, 64), integers(device, 4, 5, 0)),
    )
    cache, (qkvz, ba) = gated_delta_cache(weights, 6), gated_delta_inputs(weights, 198)
    prefix = Cache(cache.conv[1:3].clone(), cache.state[1:3].clone())
    check_prefill(weights, cache, sequences, (qkvz, ba))

    alone = gated_delta_sequences(device, [128], resumes=True)
    gated_delta_prefill(qkvz[3:131], ba[3:131], weights, prefix, alone)
    assert torch.equal(prefix.state[1], cache.state[5])


def test_a_sequence_may_have_two_checkpoints(device):
    weights = gated_delta_weights(device, 1, 2)
    sequences = dataclasses.replace(
        gated_delta_sequences(device, [65, 130], resumes=True),
        checkpoints=Checkpoints(integers(device, 64, 128), integers(device, 3, 4)),
        earlier=Checkpoints(integers(device, 0, 64), integers(device, 0, 5)),
    )
    cache = gated_delta_cache(weights, 6)
    check_prefill(weights, cache, sequences, gated_delta_inputs(weights, 195))


def test_rows_of_others_are_neither_read_nor_written(device):
    weights = gated_delta_weights(device, 1, 1)
    rows = torch.tensor([2, 3, 4, 9, 10], device=device)
    sequences = dataclasses.replace(gated_delta_sequences(device, [3, 2], True), rows=rows)
    inputs = [torch.full_like(x, torch.nan) for x in gated_delta_inputs(weights, 12)]
    for padded, real in zip(inputs, gated_delta_inputs(weights, 5), strict=True):
        padded[rows] = real
    cache = gated_delta_cache(weights, 3)
    expected = gated_delta_prefill_reference(*inputs, weights, exact_copy(cache), sequences)
    out = torch.zeros_like(expected, dtype=torch.bfloat16)
    gated_delta_prefill(*inputs, weights, cache, sequences, out=out)
    assert_outputs_close(out, expected)


def test_repeated_tokens_at_full_strength(device):
    """Equal keys with beta = 1 and no decay are the hardest triangle to invert."""
    weights = gated_delta_weights(device, 1, 1)
    weights.a_log.fill_(DECAYS["weak"])
    qkvz, ba = (x.repeat(128, 1) for x in gated_delta_inputs(weights, 1))
    ba[:, 0] = 20
    sequences = gated_delta_sequences(device, [128])
    check_prefill(weights, gated_delta_cache(weights, 2), sequences, (qkvz, ba))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("key_heads", "value_heads"), [(16, 16), (16, 32), (8, 16), (4, 8), (16, 48), (16, 64), (4, 16)]
)
def test_model_shapes(cuda, key_heads, value_heads):
    check_lengths(gated_delta_weights(cuda, key_heads, value_heads), [700, *range(1, 41), 129])


@pytest.mark.gpu
def test_every_run_gives_the_same_bits(cuda):
    weights = gated_delta_weights(cuda)
    cache, sequences = gated_delta_cache(weights, 4), gated_delta_sequences(cuda, [5000, 77, 3115])
    inputs = gated_delta_inputs(weights, 8192)
    graph, out = captured(lambda: gated_delta_prefill(*inputs, weights, cache, sequences))
    for _ in range(20):
        inputs[0].normal_()
        expected = gated_delta_prefill(*inputs, weights, cache, sequences), cache.state.clone()
        graph.replay()
        assert all(map(torch.equal, (out, cache.state), expected))


@pytest.mark.parametrize(
    ("field", "spoil", "message"),
    [
        ("starts", lambda x: x[1:], "starts is not int32"),
        ("slots", torch.Tensor.long, "slots are not one int32"),
        ("resumes", torch.Tensor.int, "resumes is not one bool"),
        ("rows", lambda _: torch.zeros(2), "rows is not one int64"),
        ("checkpoints", lambda _: Checkpoints(*torch.zeros(2, 1)), "checkpoints are not"),
    ],
)
def test_bad_sequences_name_their_cause(field, spoil, message):
    cpu = torch.device("cpu")
    weights, sequences = gated_delta_weights(cpu, 1, 1), gated_delta_sequences(cpu, [2])
    sequences = dataclasses.replace(sequences, **{field: spoil(getattr(sequences, field))})
    with pytest.raises(Unsupported, match=message):
        cache = gated_delta_cache(weights, 2)
        gated_delta_prefill(*gated_delta_inputs(weights, 2), weights, cache, sequences)
