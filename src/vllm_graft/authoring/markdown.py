"""`graft check`'s verdicts as Markdown. Names and lines from a kit appear only as code."""

from __future__ import annotations

import re
from collections.abc import Sequence

from vllm_graft.authoring.verdicts import Carried

# GitHub takes 65,536 characters in the body of a pull request or a comment.
_MOST_CHARACTERS = 65_000
_MOST_DIFF_LINES = 200
_ACTIONS = {"keep": "keeps it", "merge": "merges it", "drop": "drops it", "stop": "**needs you**"}


def render_report(findings: Sequence[Carried], old: str | None, new: str, totals: str) -> str:
    rows = ["| Change | Verdict | `graft rebase` |", "| --- | --- | --- |"]
    for finding in findings:
        name = _code(finding.change.name).replace("|", "\\|")
        rows.append(f"| {name} | {finding.verdict.value} | {_ACTIONS[finding.action]} |")
    title = f"## The kit on vLLM {new}" + (f", from {old}" if old else "")
    report = "\n\n".join([title, f"{totals}.", "\n".join(rows)])

    detailed = [finding for finding in findings if finding.main_notes]
    for section in map(_section, detailed):
        if len(report) + len(section) > _MOST_CHARACTERS:
            return f"{report}\n\n`graft check --verbose` prints the remaining details."
        report += f"\n\n{section}"
    return report


def _section(finding: Carried) -> str:
    blocks = [f"### {_code(finding.change.name)}", _fenced("\n".join(finding.main_notes), "text")]
    if finding.upstream_diff:
        lines = finding.upstream_diff.removesuffix("\n").split("\n")
        cut = f" (the first {_MOST_DIFF_LINES} of {len(lines)} lines)" * (
            len(lines) > _MOST_DIFF_LINES
        )
        diff = _fenced("\n".join(lines[:_MOST_DIFF_LINES]), "diff")
        blocks += [f"<details><summary>What upstream changed{cut}</summary>", diff, "</details>"]
    return "\n\n".join(blocks)


def _code(text: str) -> str:
    ticks, one_line = _ticks(text, 1), " ".join(text.splitlines())
    return f"{ticks} {one_line} {ticks}" if "`" in text else f"`{one_line}`"


def _fenced(text: str, language: str) -> str:
    ticks = _ticks(text, 3)
    return f"{ticks}{language}\n{text}\n{ticks}"


def _ticks(text: str, fewest: int) -> str:
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", text))])
