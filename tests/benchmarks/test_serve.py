"""The serving benchmark's traffic, arithmetic and files. test_serve_run.py runs it."""

import json

import pytest

pytest.importorskip("aiohttp", reason="needs vLLM's dependencies")
from benchmarks.serve import publish, tables
from benchmarks.serve.__main__ import main
from benchmarks.serve.cached import judge
from benchmarks.serve.client import RowError, Stream, figures
from benchmarks.serve.results import Results
from benchmarks.serve.sides import parse_variant
from benchmarks.serve.traffic import ROWS, Request, Traffic


def test_a_row_always_has_the_same_prompts_and_shares_none_with_another():
    assert Traffic(1000).row("chat-5") == Traffic(1000).row("chat-5")
    rows = [Traffic(1000).row(name) for name in ROWS if not name.startswith("agents")]
    starts = [tuple(r.prompt[:16]) for row in rows for user in row.users for r in user]
    assert len(set(starts)) == len(starts)


def test_agents_share_a_prefix_and_each_turn_extends_the_last():
    row = Traffic(1000).row("agents-3")
    prefix = row.primers[0][0].prompt[:16_000]
    for user in row.users:
        history = prefix
        for turn in user:
            assert turn.prompt[: len(history)] == history
            assert 100 <= len(turn.prompt) - len(history) <= 1200
            history = turn.prompt


def test_the_warm_up_reaches_the_largest_step_and_batch_that_fit():
    (alone,), crowd = Traffic(1000).warm_up(["chat-48", "first-32"], context=4096)
    assert max(len(request.prompt) + request.max_tokens for request in alone) == 4096
    assert len({user[0].max_tokens for user in crowd}) == 48


def stream(texts, tokens, sent=0.0):
    """A chunk each 10 ms after the first 50, cut in the middle of its event."""
    events = [{"choices": [{"text": text}]} for text in texts]
    events.append({"choices": [], "usage": {"completion_tokens": tokens}})
    pieces = []
    for index, event in enumerate(events):
        data, arrival = f"data: {json.dumps(event)}\n\n".encode(), sent + 0.05 + index / 100
        pieces += [(arrival - 0.001, data[:9]), (arrival, data[9:])]
    return Stream(Request([1, 2], 6), sent, [*pieces, (9.0, b"data: [DONE]\n\n")])


def test_tokens_count_even_if_they_come_together_or_decode_to_nothing():
    row = figures([stream(["", "", ""], 6), stream(["a b", "", "c"], 6, sent=0.03)])
    assert (row["output_tokens"], row["tokens_per_second"]) == (12, 120)
    assert (row["first_token_ms"]["median"], row["between_tokens_ms"]["p99"]) == (50, 10)


@pytest.mark.parametrize(
    ("streams", "message"),
    [([stream("ab", 2)], "for 6 tokens got 2"), ([stream("!" * 6, 6)] * 3, "after a NaN")],
)
def test_a_row_with_wrong_answers_has_no_figures(streams, message):
    with pytest.raises(RowError, match=message):
        figures(streams)


def test_a_variants_own_settings_come_last():
    variant = parse_variant("""small=best VLLM_X='a b' --max-num-seqs 8 --x '{"y": 1}'""")
    side = variant.settled(3, synthetic=True, common=["--common"], on_gpu=False)
    assert side.flags[-5:] == ("--common", "--max-num-seqs", "8", "--x", '{"y": 1}')
    assert "--speculative-config.synthetic_acceptance_length=3.0" in side.flags
    assert side.variables == {"VLLM_GRAFT_KERNELS": "0", "VLLM_X": "a b"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--rows", "chat-0"], "'chat-0' is no row"),
        (["--sides", "ours", "--trace", "best:chat-1"], "names a side that is not run"),
        (["--variant", "../x=ours"], "must start with a new name"),
        (["--sides", "ours", "ours"], "none twice"),
    ],
)
def test_a_bad_option_is_named(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "content", ['{"card": "H100"}', '{"format": 1, "model": "x", "servers": []}']
)
def test_a_file_of_other_results_is_left_alone(tmp_path, content):
    (path := tmp_path / "other.json").write_text(content)
    with pytest.raises(SystemExit, match=r"other\.json is"):
        main(["--model", str(tmp_path), "--json", str(path)])
    assert path.read_text() == content


def server(side, card="H100", **speeds):
    times = {"median": 1.0, "p99": 2.0}
    row = {"compiled": False, "first_token_ms": times, "between_tokens_ms": times}
    rows = {f"{kind}-5": row | {"tokens_per_second": speed} for kind, speed in speeds.items()}
    return {"side": side, "drafts": 0, "card": card, "rows": rows, "failures": {}}


def cells(text):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()[2:]]


def test_a_later_run_replaces_only_its_rows_and_two_cards_give_no_ratio():
    runs = [server("ours", chat=1, agents=3000), server("best", chat=1000, agents=2000)]
    results = Results("model", [*runs, server("ours", "H200", chat=1500)])
    assert cells(tables.throughput(results)) == [
        ["Chat, 5 users", "1,000", "1,500", ""],
        ["Agents, 5 users", "2,000", "3,000", "1.50x"],
    ]


def test_a_table_that_disagrees_with_its_results_is_found(tmp_path):
    (tmp_path / "docs").mkdir()
    readme = tmp_path / "README.md"
    readme.write_text("Before\n<!-- serve: throughput -->\n<!-- serve: end -->\nAfter\n")
    Results("model", [server("ours", chat=1234)]).write(tmp_path / publish.RESULTS)
    for path, text in publish.stale_files(tmp_path).items():
        path.write_text(text)
    assert "Ours 1,234" in (tmp_path / publish.CHART).read_text()
    assert not publish.stale_files(tmp_path)
    right = readme.read_text()
    readme.write_text(right.replace("1,234", "1,235"))
    assert publish.stale_files(tmp_path) == {readme: right}


def test_the_manual_agrees_with_its_results():
    assert not list(publish.stale_files(publish.ROOT)), "run `python -m benchmarks.serve.publish`"


def test_a_trace_charges_overlapping_kernels_once_and_finds_idle_time():
    from benchmarks.serve.trace import summarise

    mark = "at::cuda::(anonymous namespace)::spin_kernel(long)"
    timeline = [
        ("of an earlier step", 0, 5),
        *((mark, 10, 10), ("void a<1>(int)", 10, 30), ("b", 20, 40), ("void a<2>(int)", 45, 50)),
        *((mark, 57, 57), ("b", 57, 60)),
    ]
    events = [(name, 1000 * start, 1000 * end) for name, start, end in timeline]
    prompts, decode = map(
        summarise(events, [(True, 700), (False, 2)]).get, ("with prompts", "decode")
    )
    assert prompts["kernels"] == [["a", 2, 25], ["b", 1, 10]]
    assert (prompts["tokens"], prompts["busy_us"], prompts["idle_within_us"]) == (700, 35, 5)
    assert (decode["busy_us"], decode["idle_before_us"], decode["idle_within_us"]) == (3, 7, 0)


@pytest.mark.parametrize(
    ("tokens", "gap", "fault"),
    [(64, 0.15, None), (64, 0.5, "the gap is"), (64, float("nan"), "nan"), (0, 0, "nothing")],
)
def test_a_cached_prompt_may_differ_only_as_rounding_does(tokens, gap, fault):
    faults = judge({"repeat": {"tokens": tokens, "gap": gap}}, rounding=0.1)
    assert fault in faults[0] if fault else not faults
