"""The manual's charts and figures. test_serve.py checks that the manual itself is current."""

import json
import re

import pytest

from benchmarks.serve import publish
from benchmarks.serve.results import Results


def server(side, card="H100", compiled=False, **speeds):
    rows = {f"{k}-5": {"compiled": compiled, "tokens_per_second": v} for k, v in speeds.items()}
    return {"side": side, "drafts": 0, "card": card, "rows": rows, "failures": {}}


def bars(results):
    return re.findall(r'<rect .*width="(\d+)".*\n.*>(.*)</text>', publish.chart(results))


OURS = server("ours", chat=1000, agents=2000, reasoning=4000)


@pytest.mark.parametrize(
    "best", [[], [server("best", "H200", chat=500)], [server("best", compiled=True, chat=500)]]
)
def test_without_a_sound_comparison_no_lead_is_claimed_and_the_bars_share_a_scale(best):
    results = Results("model", [OURS, *best])
    assert "no lead" in publish.headline(results)
    assert "no lead" in publish.setup(results)
    assert bars(results) == [("105", "Ours 1,000"), ("420", "Ours 4,000"), ("210", "Ours 2,000")]


def test_the_readme_shows_the_comparison_once_there_is_one_and_a_loss_with_it():
    results = Results("model", [OURS, server("best", chat=500, reasoning=5000)])
    assert f"({publish.CHART})" in publish.headline(results)
    assert "0.80x to 2.00x" in publish.headline(results)
    assert "no lead" not in publish.setup(results)
    assert bars(results) == [
        *(("210", "Best stock 500"), ("420", "Ours 1,000, 2.00x")),
        *(("420", "Best stock 5,000"), ("336", "Ours 4,000, 0.80x")),
    ]


def test_a_figure_comes_with_its_source_and_an_edit_to_it_is_found(tmp_path):
    (tmp_path / "docs").mkdir()
    readme = tmp_path / "README.md"
    readme.write_text("<!-- figure: step -->\n| 9.99 |\n<!-- figure: end -->\n")
    Results("model", [OURS]).write(tmp_path / publish.RESULTS)
    figure = {"command": "make it", "hardware": "a card", "software": "a release"}
    figure |= {"columns": {"ms": "{:.2f}", "us": "{}"}, "rows": [[2.5, None]]}
    (tmp_path / publish.FIGURES).write_text(json.dumps({"step": figure}))
    assert publish.stale_files(tmp_path)[readme].splitlines()[3:6] == [
        "| 2.50 |    |",
        "",
        "Measured on a card (a release) by `make it`.",
    ]
    readme.write_text("<!-- figure: other -->\n<!-- figure: end -->\n")
    with pytest.raises(ValueError, match="no table other: choose from step"):
        publish.stale_files(tmp_path)
