import pytest

pytestmark = pytest.mark.slow


def test_every_fold_gives_the_chains_own_bits(monkeypatch):
    """The kernels are emulated, and the clock stands in."""
    from benchmarks import folds, report
    from tests.kernels import emulator

    emulator.load()
    monkeypatch.setattr(folds, "graph_microseconds", lambda work, replays: 2)
    rows = list(folds.measure_folds(True, [1], "cpu", 1, 256, width=128, experts=4, top_k=2))
    assert "| 2.00 | True" in report.formatted_table(folds.COLUMNS, rows)
