"""Writes the manual's tables and the README's chart from docs/serve.json.

A table stands between the lines `<!-- serve: NAME -->` and `<!-- serve: end -->` of any page.
"""

import argparse
import re
import sys
from pathlib import Path

from benchmarks.chart import bar_chart
from benchmarks.serve import tables
from benchmarks.serve.results import Results
from benchmarks.serve.sides import SIDES

ROOT = Path(__file__).parents[2]
RESULTS, CHART = "docs/serve.json", "docs/serve.svg"
_BLOCK = re.compile(r"(<!-- serve: (?!end )([\w-]+) -->\n).*?(?=<!-- serve: end -->)", re.DOTALL)


def chart(results: Results) -> str:
    groups = {}
    for title, name, servers in tables.rows_of(results, first=False):
        rows = {side: servers[side]["rows"][name] for side in SIDES if side in servers}
        speeds = {side: row["tokens_per_second"] for side, row in rows.items()}
        if speeds:
            groups[title] = [
                (side, speed / max(speeds.values()), f"{SIDES[side]} {speed:,.0f}")
                for side, speed in speeds.items()
            ]
    cards = sorted({server["card"] for server in results.servers if server["rows"]})
    return bar_chart(f"Output tokens a second over HTTP, on one {' or '.join(cards)}", groups, 190)


def stale_files(root: Path) -> dict[Path, str]:
    """Each file that disagrees with the results, and what it should hold."""
    pages = [root / "README.md", *sorted(root.glob("docs/*.md"))]
    texts = {page: page.read_text() for page in pages}
    if not (root / RESULTS).exists() and not any(map(_BLOCK.search, texts.values())):
        return {}
    results = Results.read(root / RESULTS)

    def block(match: re.Match[str]) -> str:
        if match[2] not in tables.TABLES:
            raise ValueError(
                f"there is no table {match[2]}: choose from {', '.join(tables.TABLES)}"
            )
        return match[1] + tables.TABLES[match[2]][1](results)

    wanted = {page: _BLOCK.sub(block, text) for page, text in texts.items()}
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
