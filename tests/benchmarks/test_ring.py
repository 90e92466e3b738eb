"""The ring's benchmark, which also holds our kernel against stock's ReplaySSM on the same pages."""

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.vllm(">=0.36.0")]


@pytest.mark.parametrize(("drafts", "with_stock"), [(0, True), (3, True), (3, False)])
def test_all_sides_compute_the_same_step(monkeypatch, drafts, with_stock):
    from benchmarks import report, ring
    from tests.adapters.test_state_ring import SIZES, stock_kernels
    from tests.kernels.checks import ONE_ROUNDING

    monkeypatch.setattr(ring, "graph_microseconds", lambda work: (work(), 2.0)[1])
    monkeypatch.setattr(ring, "_REQUESTS_TIMED", 1)
    monkeypatch.setattr(ring, "_HEADS", (1, 2))
    monkeypatch.setattr(ring, "_HIDDEN", 128)
    with stock_kernels() as device:
        rows = list(ring.measure_ring([3], drafts, [6], [1, 2], device.type, SIZES, with_stock))
    print(report.formatted_table(ring.COLUMNS, rows))
    timed = [(row["strands"], row["early"]) for row in rows]
    assert timed == [(1, False), (1, True), (2, False), (2, True)]
    assert all(row["same"] and row["plain_difference"] < 2 * ONE_ROUNDING for row in rows)
    # Stock rounds the queries, the keys, the values and the output before its norm.
    assert not with_stock or all(0 < row["difference"] < 4 * ONE_ROUNDING for row in rows)
