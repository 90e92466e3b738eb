"""`tune --models` and `routed` on real layers. The clock and stock's GPU kernels stand in."""

import argparse
import json
import math
import sys

import pytest

from benchmarks import models

SMALL = {
    "hidden_size": 256,
    "head_dim": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
DENSE = SMALL | {"intermediate_size": 768}
MOE = SMALL | dict(zip((*models.EXPERTS, *models.WIDTHS), (4, 2, 256, 256), strict=True))


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs a command for a model, and returns its rows and the table as the kernels read it."""
    import torch
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

    from benchmarks import __main__ as main
    from benchmarks import blocks, contest, shards
    from scripts.harness import host
    from tests.adapters import checkpoints, forked_ranks, formats
    from tests.kernels import emulator
    from vllm_graft.kernels import shapes

    if host.device() != "cpu":
        pytest.skip("with a GPU, run the commands themselves")

    def eager():
        return torch.compiler.set_stance("force_eager")  # A CPU would compile the activation.

    def run(sizes, *arguments):
        (tmp_path / "config.json").write_text(json.dumps({"text_config": sizes}))
        result = tmp_path / "result.json"
        words = [*arguments, "--models", str(tmp_path), "--json", str(result)]
        monkeypatch.setattr(sys, "argv", ["benchmarks", *words])
        with checkpoints.back_ends(formats.FORMATS["fp8"].unpack), eager():
            main.main()
        return json.loads(result.read_text())["shapes"], shapes._table(blocks.DEVICE)

    emulator.load()
    forked_ranks.stand_in_for_cuda(monkeypatch)
    monkeypatch.setattr(TritonExperts, "apply", stock_experts)
    monkeypatch.setattr(blocks, "DEVICE", torch.device("cpu"))
    monkeypatch.setattr(contest, "graph_microseconds", lambda work, _: 1.0)
    monkeypatch.setattr(shards, "_L2_OVERFLOW", 0)
    monkeypatch.setattr(main, "require_hopper", lambda: None)
    monkeypatch.setattr(main.report, "card", lambda: "CPU")
    monkeypatch.setattr(main, "_TABLES", tmp_path)
    monkeypatch.setattr(shapes, "TABLES", tmp_path)
    monkeypatch.setattr(shapes, "_table", shapes._table.__wrapped__)
    monkeypatch.setenv("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    return run


def stock_experts(experts, *, output, hidden_states, w1, w2, topk_weights, topk_ids, **given):
    from vllm_graft.kernels.matrix import Matrix
    from vllm_graft.kernels.routed.reference import routed_reference
    from vllm_graft.kernels.routed.weights import RoutedTokens, RoutedWeights

    matrices = Matrix(w1, experts.w1_scale), Matrix(w2, experts.w2_scale)
    weights = RoutedWeights(*matrices, topk_ids.shape[1], given["expert_map"])
    tokens = RoutedTokens(hidden_states, given["a1q_scale"], topk_ids, topk_weights)
    output.copy_(routed_reference(tokens, weights))


def assert_both_sides_agree_and_ties_go_to_stock(rows, table):
    assert all(row["difference"] < 2**-4 for row in rows), rows  # One rounding to FP8.
    assert {settings for batches in table.values() for settings in batches.values()} == {None}


@pytest.mark.vllm(">=0.36.0")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "mlp"),
    [
        (DENSE, {"fp8 gated projection, 768 x 256", "fp8 projection, 256 x 384"}),
        (MOE, {"fp8 block of 2 of 4 experts, 256 x 128"}),
    ],
)
def test_tune_times_each_layer_of_a_shard(command, sizes, mlp):
    rows, table = command(sizes, "tune", "--ranks", "2", "--tokens", "2", "129")
    assert set(table) == mlp | {"fp8 projection, 512 x 256", "fp8 projection, 256 x 128"}
    assert_both_sides_agree_and_ties_go_to_stock(rows, table)


@pytest.mark.vllm(">=0.36.0")
@pytest.mark.slow
def test_routed_times_both_layouts(command):
    rows, table = command(MOE, "routed", "--ranks=2", "--moe-backend=triton", "--tokens", "1", "66")
    name = "fp8 2 of 4 experts, 2 here, {} tokens, against TritonExperts, 256 x 256"
    names = [name.format(kind) for kind in ("all", "own")]
    assert {(row["stock"], row["moe_backend"]) for row in rows} == {("TritonExperts", "triton")}
    assert list(table) == names
    assert list(table[names[0]]) == [2, 132]
    assert max(table[names[1]]) < 132
    assert_both_sides_agree_and_ties_go_to_stock(rows, table)


@pytest.mark.vllm(">=0.36.0")
@pytest.mark.slow
def test_routed_outlives_a_batch_that_fails_and_frees_its_graphs(command, monkeypatch, tmp_path):
    import torch

    from benchmarks import routed

    def stock(tokens, *rest):
        if len(tokens.values) == 2:
            raise torch.OutOfMemoryError
        return right(tokens, *rest)

    right, freed = routed._stock, []
    monkeypatch.setattr(routed, "_stock", stock)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: freed.append(True))
    with pytest.raises(SystemExit, match="OutOfMemoryError"):
        command(MOE, "routed", "--ranks=2", "--moe-backend=triton", "--tokens", "1", "4")
    rows = json.loads((tmp_path / "result.json").read_text())["shapes"]
    assert math.isnan(rows[0]["ratio"]) and not rows[0]["taken"]
    assert rows[1]["difference"] < 2**-4
    assert len(freed) >= len(rows) == 4


@pytest.mark.vllm(">=0.36.0")
def test_wide_keeps_its_own_figures_if_the_rival_fails_and_frees_its_graphs(monkeypatch):
    import torch

    from benchmarks import wide
    from vllm_graft.kernels.settings import Settings

    def rival(case):
        raise RuntimeError("it does not compile")

    expected, freed = torch.ones(2, 4), []
    monkeypatch.setattr(wide, "graph_microseconds", lambda work, _: len(work()))
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: freed.append(True))
    row = wide._race([expected], rival, lambda case, _: [case], expected, [Settings()])
    assert row["wide_us"] == 1 and math.isnan(row["without_us"]) and not row["taken"]
    assert freed


def test_the_kernels_read_what_was_recorded(tmp_path, monkeypatch):
    import torch

    from benchmarks import blocks, contest
    from vllm_graft.kernels import shapes
    from vllm_graft.kernels.settings import Settings

    def record(shape, verdicts):
        rows = (
            {"shape": shape, "tokens": tokens, "taken": taken, "settings": {"up_blocks": tokens}}
            for tokens, taken in verdicts.items()
        )
        contest.write_table(tmp_path, rows)

    cpu = torch.device("cpu")
    monkeypatch.setattr(blocks, "DEVICE", cpu)
    monkeypatch.setattr(shapes, "TABLES", tmp_path)
    monkeypatch.setattr(shapes, "_table", shapes._table.__wrapped__)
    record("a", {1: False})
    record("lost", {1: False})
    record("a", {16: True, 2: True, 4: True, 8: False})
    assert [n for n in range(1, 19) if shapes.is_ours(cpu, "a", n)] == [1, 2, 3, 4, 16, 17, 18]
    assert shapes.describe(cpu, "a", None).startswith("for 1 to 4, 16 or more tokens; stock's")
    assert shapes.settings_of(cpu, "a", 3) == Settings(up_blocks=4)
    assert shapes.describe(cpu, "lost", 32).startswith("for no batch")
    assert shapes.is_ours(cpu, "never timed", 7)


def test_the_search_passes_over_settings_that_do_not_launch():
    from benchmarks.contest import improve
    from vllm_graft.kernels.library import LaunchError
    from vllm_graft.kernels.settings import Settings

    def cost(settings):
        if settings.up_stages > 2:
            raise LaunchError
        return 10 - settings.up_stages + abs(settings.up_blocks - 6)

    choices = {"up_stages": (1, 2, 3), "up_blocks": (3, 6, 12)}
    assert improve(cost, [Settings()], choices) == (Settings(up_stages=2, up_blocks=6), 8)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("tune --models 72B", "72B is neither one of 27B"),
        ("tune --models 35B-A3B --ranks 8", "moe_intermediate_size is 512, not a multiple of 8 x"),
        ("tune --ranks 2", "only with --models"),
        ("routed --models 27B", "needs a model with experts"),
        ("routed --ranks 3", "num_experts is 256"),
        ("tune --moe-backend triton", "only routed takes"),
        ("routed --tokens 0", "must be positive"),
    ],
)
def test_bad_arguments_name_their_cause(words, cause, capsys):
    parser = argparse.ArgumentParser()
    parser.add_argument("command")
    models.add_arguments(parser)
    with pytest.raises(SystemExit):
        models.check_arguments(parser, parser.parse_args(words.split()))
    assert cause in capsys.readouterr().err


@pytest.mark.vllm(">=0.36.0")
@pytest.mark.slow
def test_wide_records_only_right_settings_that_win(command, monkeypatch):
    from benchmarks import wide

    def clock(cases, run, *settings):
        return 1 + abs(settings[0].wide_stages - 3) + (len(cases) > 2) / 2 if settings else 2

    def spoil_three_stages(*arguments, settings, **options):
        results = right(*arguments, settings=settings, **options)
        return (
            [1.01 * y for y in results] if settings.wide_stages == 3 and arguments[2] else results
        )

    right = wide.wide_linear.wide_linear
    monkeypatch.setattr(wide.wide_linear, "wide_linear", spoil_three_stages)
    monkeypatch.setattr(wide, "_time", clock)
    monkeypatch.setattr(wide, "_CUTS", 2)
    rows, table = command(MOE, "wide", "--ranks", "2", "--tokens", "2", "33")
    won = {name for name, batches in table.items() if all(batches.values())}
    assert won == {"fp8 wide projection, 256 x 128"}
    assert set(table) - won == {"fp8 wide projection, 512 x 256"}
    assert [row["wrong"] for row in rows] == [1, 1, 0, 0]
    assert all(row["wide_error"] < 2**-8 and row["without_error"] < 2**-4 for row in rows)
