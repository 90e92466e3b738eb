"""The load driver's traffic, verdicts and command line."""

import dataclasses

import pytest

from benchmarks.load.report import Report
from benchmarks.load.traffic import FEW, MIN_REQUESTS, ROUNDS, Load, Traffic
from tests.runtime.nodes import free_port
from tests.serving.arguments import configure

LOAD = Load(requests=403, concurrency=32, max_prompt=4000, max_output=96, vocabulary=1000)
GOOD = Report(completed=80, cancelled=20, preemptions=1, memory_mib={"host": [900, 910, 905]})


def rounds(load):
    traffic = Traffic(load, block_size=1152, context=4096)
    return [traffic.round(index) for index in range(ROUNDS)]


@pytest.mark.parametrize("count", [MIN_REQUESTS, LOAD.requests])
def test_every_round_has_a_crowd_and_each_small_batch(count):
    planned = rounds(dataclasses.replace(LOAD, requests=count))
    assert sum(len(requests) for waves in planned for _, requests in waves) == count
    for waves in planned:
        assert [width for width, _ in waves] == [LOAD.concurrency, *FEW]
        assert all(len(requests) >= width for width, requests in waves[1:])


def test_the_traffic_is_mixed_repeatable_and_fits_the_context():
    assert rounds(LOAD) == rounds(LOAD) != rounds(dataclasses.replace(LOAD, seed=1))
    requests = [request for waves in rounds(LOAD) for _, wave in waves for request in wave]
    spans = [(len(r.prompt), len(r.prompt) + r.max_tokens) for r in requests]
    assert min(spans)[0] == 1 and max(spans)[0] > 3456
    assert max(end for _, end in spans) <= 4096
    assert sum(start // 1152 < end // 1152 for start, end in spans) > len(requests) / 5
    assert {None, 0, 1} <= {request.cancel_after for request in requests}
    first_blocks = [tuple(r.prompt[:1152]) for r in requests if len(r.prompt) > 1152]
    assert len(set(first_blocks)) < 0.75 * len(first_blocks)


def test_a_load_that_cannot_fit_the_context_is_refused():
    with pytest.raises(ValueError, match="context of 256"):
        Traffic(LOAD, block_size=16, context=256)


@pytest.mark.parametrize(
    ("seen", "fault"),
    [
        ({"errors": ["500"]}, "1 requests failed"),
        ({"bad_logprobs": 1}, "NaN"),
        ({"memory_mib": {"host": [900, 900], "GPU": [900, 940]}}, "GPU memory grew by 40.0 MiB"),
        ({"memory_mib": {}}, "not measured"),
        ({"preemptions": 0}, "nothing was preempted"),
        ({"cancelled_but_finished": 20}, "20 cancelled requests in full"),
        ({"stopped_because": "it died", "preemptions": 0}, "it died"),
    ],
)
def test_each_fault_is_named(seen, fault):
    assert GOOD.faults() == []
    (found,) = dataclasses.replace(GOOD, **seen).faults()
    assert fault in found


@pytest.mark.vllm(">0.22.1")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "--url --serve is required"),
        (["--url=localhost:1"], "not an http or https address"),
        (["--serve=tiny", "--requests=5"], f"at least {MIN_REQUESTS}"),
        (["--serve=tiny", "--concurrency=0"], "must be positive"),
        (["--serve=tiny", "--pid=1"], "--pid goes with --url"),
    ],
)
def test_bad_usage(arguments, message, capsys):
    from benchmarks.load.__main__ import main

    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err


@pytest.mark.vllm(">0.22.1")
def test_a_server_that_is_not_there_is_named():
    from benchmarks.load.__main__ import main

    url = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(SystemExit, match=f"error: {url}/v1/models: Connection error"):
        main(["--url", url])


@pytest.mark.slow
@pytest.mark.vllm(">0.22.1")
def test_vllm_takes_the_full_servers_arguments(tmp_path):
    from benchmarks.load.servers import FULL_LOAD, full_arguments
    from scripts.harness.geometry import write_config

    _, config = configure(write_config(tmp_path, is_fp8=True), *full_arguments())
    assert config.speculative_config.method == "mtp"
    assert config.cache_config.enable_prefix_caching
    assert FULL_LOAD.max_prompt + FULL_LOAD.max_output <= config.model_config.max_model_len
    assert FULL_LOAD.requests >= 2000
