import pytest
import torch

from scripts.harness.inputs import activations, matrix, relative_error
from tests.kernels.checks import assert_rows_close, captured
from vllm_graft.kernels import shapes
from vllm_graft.kernels.library import LaunchError, Unsupported
from vllm_graft.kernels.linear import wide
from vllm_graft.kernels.linear.launcher import linear
from vllm_graft.kernels.linear.reference import linear_reference
from vllm_graft.kernels.linear.wide import wide_linear
from vllm_graft.kernels.matrix import Matrix
from vllm_graft.kernels.settings import Settings


def cut(tokens, groups=1, splits=1, stages=2, prefetch=0):
    return Settings(
        wide_tokens=tokens,
        wide_groups=groups,
        wide_splits=splits,
        wide_stages=stages,
        wide_prefetch=prefetch,
    )


@pytest.mark.parametrize("is_fp8", [True, False])
@pytest.mark.parametrize(
    ("tokens", "settings"),
    [
        pytest.param(1, cut(16, stages=1), id="one token"),
        pytest.param(35, cut(16, 2, splits=7, stages=6), id="more splits than eights"),
        pytest.param(33, cut(32, 3, stages=3, prefetch=2), id="two tiles of tokens"),
        pytest.param(57, cut(64, 1, splits=2, prefetch=9), id="uneven splits"),
        pytest.param(90, cut(96, 2, splits=5, stages=1), id="the inbox outgrows the stages"),
        pytest.param(131, cut(128, 3, splits=3), id="the largest block"),
    ],
)
def test_both_projections_match_the_reference(device, is_fp8, tokens, settings):
    weights, rider = matrix(device, is_fp8, 202, 896), matrix(device, False, 67, 896)
    x = activations(device, tokens, 1024)[:, 128:]
    first, second = wide_linear(x, weights, rider, settings=settings)
    assert_rows_close(first, linear_reference(x, weights))
    assert_rows_close(second, linear_reference(x, rider))


@pytest.mark.parametrize("splits", [1, 8])
def test_fp32_results_are_not_rounded(device, splits):
    router, gate = matrix(device, False, 70, 1024), matrix(device, False, 1, 1024)
    x = activations(device, 19, 1024)
    logits = wide_linear(x, router, gate, dtype=torch.float32, settings=cut(32, splits=splits))
    for result, weights in zip(logits, (router, gate), strict=True):
        assert relative_error(result, linear_reference(x, weights)) < 2**-16


def test_scales_of_any_size_and_sign_over_a_long_depth(device):
    weights, x = matrix(device, True, 64, 70 * 128), activations(device, 3, 70 * 128)
    weights.scales.mul_(torch.empty_like(weights.scales).log_normal_(0, 3))
    weights.scales[0, ::5] *= -1
    weights.scales[0, [0, 33, 34, 69]] = 0
    weights.scales[0, 40] = 1e-38
    (out,) = wide_linear(x, weights, dtype=torch.float32, settings=cut(16))
    assert relative_error(out, linear_reference(x, weights)) < 2**-14


def test_every_fp8_value_is_widened_exactly(device):
    codes = torch.arange(256, dtype=torch.uint8, device=device)
    values = codes.where(codes % 128 != 127, 0).view(torch.float8_e4m3fn)
    weights = Matrix(values.repeat(16, 1), torch.ones(1, 2, device=device))
    x = torch.eye(256, dtype=torch.bfloat16, device=device)
    (out,) = wide_linear(x, weights, dtype=torch.float32)
    assert torch.equal(out, values.float()[:, None].expand(256, 16))


def test_garbage_in_padded_rows_reaches_no_real_row(device):
    weights, x = matrix(device, True, 64, 256), activations(device, 40, 256)
    (clean,) = wide_linear(x, weights, settings=cut(64, splits=2))
    x[35:], x[36] = torch.nan, torch.inf
    (out,) = wide_linear(x, weights, settings=cut(64, splits=2))
    assert torch.equal(out[:35], clean[:35])


@pytest.mark.gpu
@pytest.mark.parametrize("is_fp8", [True, False])
@pytest.mark.parametrize(
    ("rows", "depth"), [(12288, 2048), (2048, 4096), (16384, 5120), (5120, 6144), (5120, 17408)]
)
def test_model_shapes_are_as_accurate_as_in_a_small_batch(cuda, is_fp8, rows, depth):
    weights, rider = matrix(cuda, is_fp8, rows, depth), matrix(cuda, False, 96, depth)
    for tokens in (1, 33, 128, 200, 512):
        x = activations(cuda, tokens, depth)
        expected = linear_reference(x, weights)
        allowed = 1.001 * relative_error(linear(x, weights)[0], expected)
        for settings in wide.candidates(weights, tokens)[:6]:
            first, second = wide_linear(x, weights, rider, settings=settings)
            assert_rows_close(first, expected)
            assert_rows_close(second, linear_reference(x, rider))
            assert relative_error(first, expected) <= allowed


@pytest.mark.gpu
@pytest.mark.usefixtures("overlapping")
@pytest.mark.parametrize("settings", [cut(64, 2, stages=3), cut(128, 2, 8), cut(32, 1, 3)])
def test_a_graph_follows_its_inputs_and_repeats_exactly(cuda, settings):
    weights, x = matrix(cuda, True, 2048, 2048), activations(cuda, 100, 2048)

    def project(y):
        return wide_linear(y, weights, settings=settings)[0]

    graph, out = captured(lambda: project(project(project(x))))
    for _ in range(20):
        expected = x.normal_()
        graph.replay()
        for _ in range(3):
            torch.cuda.synchronize()
            expected = project(expected)
        assert torch.equal(out, expected)


def test_a_timed_shape_is_ours_only_where_it_won(monkeypatch):
    weights = matrix(torch.device("cpu"), True, 128, 256)

    def taken():
        return [n for n in range(1, 600) if wide.settings_if_ours(weights, n)]

    monkeypatch.setattr(shapes, "_table", lambda _: {})
    assert taken() == []
    batches = {16: cut(16), 18: cut(32), 64: None, 510: cut(96), 512: cut(128)}
    monkeypatch.setattr(shapes, "_table", lambda _: {wide.shape_name(weights): batches})
    assert taken() == [16, 17, 18, 510, 511, 512]
    assert wide.settings_if_ours(weights, 17) == cut(32)


def test_bad_arguments_name_their_cause(device):
    weights, x = matrix(device, True, 128, 256), activations(device, 4, 256)
    with pytest.raises(Unsupported, match="x is not BF16 rows"):
        wide_linear(x[:1].expand(4, 256), weights)
    for settings, cause in (
        (cut(48), "a tile has 16"),
        (cut(16, splits=3), "too many or too few splits"),
        (cut(16, groups=4), "do not fit"),
        (cut(128, stages=6), "do not fit"),
    ):
        with pytest.raises(LaunchError, match=cause):
            wide_linear(x, weights, settings=settings)
