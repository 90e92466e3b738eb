import math

import pytest

pytestmark = pytest.mark.vllm(">=0.36.0")


def test_every_setting_is_checked_and_a_failure_loses_no_other(monkeypatch):
    from benchmarks import attention
    from scripts.harness import host
    from tests.kernels import emulator
    from vllm_graft.kernels.attention.launcher import Settings

    if host.device() != "cpu":
        pytest.skip("with a GPU, run the benchmark itself")
    emulator.load()
    monkeypatch.setattr(attention, "graph_microseconds", lambda work: (work(), 2.0)[1])
    monkeypatch.setattr(attention, "SETTINGS", (Settings(stages=8), Settings(16, 4)))
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    (row,) = attention.measure_attention([[(40, 2), (3, 2)]], "cpu", sizes, 2, page_rows=16)
    times = row["settings_us"]
    assert math.isnan(times.pop("32/8/1/1")), "these stages do not fit"
    assert times == {"16/4/1/1": 1.0, "32/2/1/1": 1.0}
    assert math.isnan(row["stock_us"]), "FlashAttention needs a GPU"
    assert "3 to 40" in attention.attention_tables([row | {"settings_us": times | {"32/8/1/1": 3}}])
