"""Results as Markdown."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from benchmarks.report import table
from benchmarks.serve.results import Record, Results
from benchmarks.serve.sides import SIDES
from benchmarks.serve.traffic import kind_and_size

_KINDS = ("chat", "reasoning", "agents", "first")
_KERNELS_SHOWN = 18


def title(drafts: int, name: str) -> str:
    kind, size = kind_and_size(name)
    unit = "token" if kind == "first" else "user"
    text = f"{'prompt of' if kind == 'first' else kind + ','} {size:,} {unit}{'s' * (size > 1)}"
    return f"With {drafts} drafts: {text}" if drafts else text.capitalize()


def rows_of(results: Results, first: bool) -> Iterator[tuple[str, str, dict[str, Record]]]:
    """The title, name and servers of the first-token rows, or of all others."""
    latest = results.latest()
    for drafts, name in sorted(latest, key=lambda key: (key[0], *_place(key[1]))):
        if name.startswith("first") == first:
            yield title(drafts, name), name, latest[drafts, name]


def _place(name: str) -> tuple[int, int]:
    kind, size = kind_and_size(name)
    return _KINDS.index(kind), size


def _sides(servers: Iterable[Record]) -> list[str]:
    names = dict.fromkeys(server["side"] for server in servers if server["rows"])
    return [side for side in SIDES if side in names] + [side for side in names if side not in SIDES]


def _by_side(
    results: Results,
    first: bool,
    cell: Callable[[dict[str, Any]], str],
    speed: Callable[[dict[str, Any]], float] | None = None,
) -> str:
    """A ratio needs one card for both sides."""
    sides, lines = _sides(results.servers), []
    compared = [s for s in sides if s not in ("stock", "best") and speed and "best" in sides]
    for heading, name, servers in rows_of(results, first):
        rows = {side: server["rows"][name] for side, server in servers.items()}
        cells = {side: cell(row) + doubt(servers[side], row) for side, row in rows.items()}
        ratios = {
            side: f"{speed(rows[side]) / speed(rows['best']):.2f}x"
            for side in compared
            if {side, "best"} <= rows.keys() and servers[side]["card"] == servers["best"]["card"]
        }
        lines.append(
            [heading, *(cells.get(s, "") for s in sides), *(ratios.get(s, "") for s in compared)]
        )
    header = ["Traffic", *(SIDES.get(side, side) for side in sides)]
    header += [f"{SIDES.get(side, side)} against best" for side in compared]
    return table(header, lines) if lines else ""


def doubt(server: Record, row: dict[str, Any]) -> str:
    return " (compiled)" * row["compiled"] + " (degenerate)" * ("probe" in server["failures"])


def _latency(field: str) -> Callable[[dict[str, Any]], str]:
    return lambda row: "{median:,.1f} / {p99:,.1f}".format(**row[field]) if row[field] else ""


def throughput(results: Results) -> str:
    def speed(row: dict[str, Any]) -> float:
        return row["tokens_per_second"]

    return _by_side(results, False, lambda row: f"{speed(row):,.0f}", speed)


def lone_prompt(results: Results) -> str:
    first_token = _latency("first_token_ms")
    return _by_side(results, True, first_token, lambda row: 1 / row["first_token_ms"]["median"])


def first_token(results: Results) -> str:
    return _by_side(results, False, _latency("first_token_ms"))


def between_tokens(results: Results) -> str:
    return _by_side(results, False, _latency("between_tokens_ms"))


def servers(results: Results) -> str:
    ready = {(s["drafts"], s["side"]): s for s in results.servers if "cache_tokens" in s}
    lines = [
        [
            SIDES.get(side, side),
            drafts,
            f"{server['cache_tokens']:,}" if server["cache_tokens"] else "",
            server["versions"]["vllm"],
            server["card"],
        ]
        for (drafts, side), server in sorted(ready.items(), key=lambda item: item[0][0])
    ]
    header = ["Server", "Drafts", "Cache, tokens", "vLLM", "Card"]
    return table(header, lines) if lines else ""


TABLES = {
    "throughput": ("Output tokens a second", throughput),
    "first-token": ("Time to the first token, ms: median / p99", first_token),
    "between-tokens": ("Time between tokens, ms: median / p99", between_tokens),
    "lone-prompt": ("Time to a lone prompt's first token, ms: median / p99", lone_prompt),
    "servers": ("Servers", servers),
}


def all_tables(results: Results) -> str:
    made = ((heading, make(results)) for heading, make in TABLES.values())
    return "\n".join(f"{heading}\n{text}" for heading, text in made if text)


def trace_text(heading: str, trace: dict[str, Any]) -> str:
    lines = []
    for kind, step in trace.items():
        lines.append(
            "{heading}, {kind}: {steps} steps of {tokens} tokens. A step is busy {busy_us:.0f} us, "
            "idle {idle_within_us:.0f} within and {idle_before_us:.0f} before".format(
                heading=heading, kind=kind, **step
            )
        )
        shown, rest = step["kernels"][:_KERNELS_SHOWN], step["kernels"][_KERNELS_SHOWN:]
        shown += [["all others", *(sum(k[i] for k in rest) for i in (1, 2))]] * bool(rest)
        lines += [f"{us:9.0f} us {launches:6.1f} x {name}" for name, launches, us in shown]
    return "\n".join(lines)
