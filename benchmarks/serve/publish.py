"""Writes the manual's tables and charts from docs/serve.json and docs/figures.json.

A table stands between the lines `<!-- serve: NAME -->` and `<!-- serve: end -->` of any page, or
between the same lines with `figure` for `serve`.
"""

import argparse
import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.chart import bar_chart
from benchmarks.figures import Figure, read_figures
from benchmarks.serve import tables
from benchmarks.serve.results import Results
from benchmarks.serve.sides import SIDES

ROOT = Path(__file__).parents[2]
RESULTS, CHART = "docs/serve.json", "docs/serve.svg"
FIGURES = "docs/figures.json"
_NO_LEAD = "**The best stock has not been timed beside ours, so no lead is shown.**"
_BLOCK = re.compile(r"(<!-- (serve|figure): (?!end )([\w.-]+) -->\n).*?(?=<!-- \2: end -->)", re.S)


def _speeds(results: Results) -> Iterator[tuple[str, dict[str, float]]]:
    """Each row's tokens a second by side, less those that are in doubt or from another card."""
    for title, name, servers in tables.rows_of(results, first=False):
        sound = {
            side: servers[side]
            for side in SIDES
            if side in servers and not tables.doubt(servers[side], servers[side]["rows"][name])
        }
        if "ours" in sound:
            alike = {side: s for side, s in sound.items() if s["card"] == sound["ours"]["card"]}
            yield title, {side: s["rows"][name]["tokens_per_second"] for side, s in alike.items()}


def _leads(results: Results) -> list[float]:
    return [row["ours"] / row["best"] for _, row in _speeds(results) if "best" in row]


def chart(results: Results) -> str:
    """Once there is a comparison, it shows only the rows that have one."""
    rows, is_compared = dict(_speeds(results)), bool(_leads(results))
    rows = {title: row for title, row in rows.items() if "best" in row or not is_compared}
    most = max((max(row.values()) for row in rows.values()), default=1)
    groups = {
        title: [
            (
                side,
                speed / (max(row.values()) if is_compared else most),
                f"{SIDES[side]} {speed:,.0f}"
                + (f", {speed / row['best']:.2f}x" if side == "ours" and is_compared else ""),
            )
            for side, speed in row.items()
        ]
        for title, row in rows.items()
    }
    cards = sorted({server["card"] for server in results.servers if server["rows"]})
    title = f"Output tokens a second over HTTP, on one {' or '.join(cards)}"
    return bar_chart(title + ". Each row has its own scale." * is_compared, groups, 215)


def headline(results: Results) -> str:
    if leads := _leads(results):
        return (
            f"![Output tokens a second, ours beside the best stock vLLM]({CHART})\n\n"
            f"Over HTTP, the kit with no flags serves {min(leads):.2f}x to {max(leads):.2f}x the "
            "tokens a second of stock vLLM\nwith the best flags that we know.\n"
        )
    return _NO_LEAD + "\n"


def setup(results: Results) -> str:
    lines = [f"The model is {results.model}."]
    if not _leads(results):
        lines.append(_NO_LEAD)
    for side, server in {s["side"]: s for s in results.servers if s["side"] not in SIDES}.items():
        settings = [*map("=".join, server["variables"].items()), *server["flags"]]
        lines.append(f"`{side}` is a variant that ran with `{shlex.join(settings)}`.")
    return "\n".join(lines) + "\n\n" + tables.servers(results)


def stale_files(root: Path) -> dict[Path, str]:
    """Each file that disagrees with the results, and what it should hold."""
    results = Results.read(root / RESULTS)
    figures: dict[str, Figure] = read_figures(root / FIGURES) if (root / FIGURES).exists() else {}
    served = {name: make for name, (_, make) in tables.TABLES.items()}
    served |= {"headline": headline, "setup": setup}

    def block(match: re.Match[str]) -> str:
        opening, kind, name = match.groups()
        if name not in (known := served if kind == "serve" else figures):
            raise ValueError(f"there is no table {name}: choose from {', '.join(known)}")
        return opening + (served[name](results) if kind == "serve" else figures[name].markdown())

    pages = [root / "README.md", *sorted(root.glob("docs/*.md"))]
    wanted = {page: _BLOCK.sub(block, page.read_text()) for page in pages}
    wanted[root / CHART] = chart(results)
    return {path: t for path, t in wanted.items() if not path.exists() or path.read_text() != t}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serve.publish", description=__doc__)
    parser.add_argument("--show", type=Path, metavar="FILE", help="only print this file's tables")
    options = parser.parse_args()
    try:
        if options.show:
            results = Results.read(options.show)
            print(tables.all_tables(results))
            for server in results.servers:
                for name, trace in server["traces"].items():
                    print(tables.trace_text(f"{server['side']}+{server['drafts']}, {name}", trace))
            return
        for path, text in stale_files(ROOT).items():
            path.write_text(text)
            print(f"wrote {path.relative_to(ROOT)}")
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
