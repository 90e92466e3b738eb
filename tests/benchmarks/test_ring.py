"""The ring's benchmark, which also holds our kernel against stock's ReplaySSM on the same pages."""

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.vllm(">=0.36.0")]


@pytest.mark.parametrize("drafts", [0, 3])
def test_both_sides_compute_the_same_step(monkeypatch, drafts):
    from benchmarks import report, ring
    from tests.adapters.test_state_ring import SIZES, stock_kernels
    from tests.kernels.checks import ONE_ROUNDING

    monkeypatch.setattr(ring, "graph_microseconds", lambda work: (work(), 2.0)[1])
    monkeypatch.setattr(ring, "_REQUESTS_TIMED", 1)
    with stock_kernels() as device:
        rows = ring.measure_ring([3], drafts, [6], [1, 3], device.type, SIZES)
    print(report.formatted_table(ring.COLUMNS, rows))
    assert [row["strands"] for row in rows] == [1, 3]
    # Stock rounds the queries, the keys, the values and the output before its norm.
    assert all(0 < row["difference"] < 4 * ONE_ROUNDING for row in rows)
