"""`graft check`'s verdicts as Markdown. Names and lines from a kit appear only as code."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from vllm_graft.authoring.review import Review
from vllm_graft.authoring.verdicts import Carried
from vllm_graft.symbols.seam import RUNTIME

# GitHub takes 65,536 characters in the body of a pull request or a comment.
_MOST_CHARACTERS = 65_000
_MOST_DIFF_LINES = 200
_MOST_BLOCK_CHARACTERS = 10_000
_ACTIONS = {"stop": "**needs you**", "merge": "merges it", "drop": "drops it", "keep": "keeps it"}


def render_review(review: Review) -> str:
    """Failures come first, so that they are the last to be cut."""
    findings = sorted(review.findings, key=lambda f: (list(_ACTIONS).index(f.action), f.fits))
    title = f"## The kit on vLLM {review.new}" + (f", from {review.old}" if review.old else "")
    report = "\n\n".join([title, f"{review.totals}.", *_opening(review), _table(findings)])
    is_cut = False
    for section in _sections(review, findings):
        if len(report) + len(section) > _MOST_CHARACTERS:
            is_cut = True
            break
        report += f"\n\n{section}"
    return report + "\n\n`graft check --verbose` prints the remaining details." * is_cut


def render_report(findings: Sequence[Carried], old: str | None, new: str, totals: str) -> str:
    """For verdicts alone. They give the totals."""
    return render_review(Review(old, new, list(findings), [], [], []))


def _opening(review: Review) -> Iterator[str]:
    if review.runtime:
        yield f"**{RUNTIME} needs symbols that this release lacks.**"
        yield _fenced("\n".join(map(str, review.runtime)), "text")
    if review.refusals:
        yield "**`graft apply` would refuse this release.**" + (
            f" Run `graft rebase {review.new}` to carry the kit over." if review.old else ""
        )
        yield _fenced("\n".join(map(str, review.refusals)), "text")


def _table(findings: Sequence[Carried]) -> str:
    rows, room = (
        ["| Change | Verdict | `graft rebase` |", "| --- | --- | --- |"],
        _MOST_CHARACTERS // 2,
    )
    for number, finding in enumerate(findings):
        name = _code(finding.label).replace("|", "\\|")
        rows.append(f"| {name} | {finding.verdict.value} | {_ACTIONS[finding.action]} |")
        if (room := room - len(rows[-1]) - 1) < 0:
            rows[-1] = f"| {len(findings) - number:,} more, which `--json` lists | | |"
            break
    return "\n".join(rows)


def _sections(review: Review, findings: Sequence[Carried]) -> Iterator[str]:
    for finding in findings:
        if notes := finding.main_notes:
            blocks = [f"### {_code(finding.label)}", _fenced("\n".join(notes), "text")]
            diff = [_folded(finding.upstream_diff)] if finding.upstream_diff else []
            yield "\n\n".join(blocks + diff)
    for changed in review.changed:
        users = ", ".join(map(_code, changed.used_by))
        yield f"### {_code(changed.symbol)} changed\n\nUsed by {users}.\n\n{_folded(changed.diff)}"


def _folded(diff: str) -> str:
    lines = diff.removesuffix("\n").split("\n")
    is_long = len(lines) > _MOST_DIFF_LINES
    cut = f" (the first {_MOST_DIFF_LINES} of {len(lines)} lines)" if is_long else ""
    block = _fenced("\n".join(lines[:_MOST_DIFF_LINES]), "diff")
    return f"<details><summary>What upstream changed{cut}</summary>\n\n{block}\n\n</details>"


def _code(text: str) -> str:
    ticks, one_line = _ticks(text, 1), " ".join(text.splitlines())
    return f"{ticks} {one_line} {ticks}" if "`" in text else f"`{one_line}`"


def _fenced(text: str, language: str) -> str:
    if len(text) > _MOST_BLOCK_CHARACTERS:
        text = f"{text[:_MOST_BLOCK_CHARACTERS]}\n[cut]"
    ticks = _ticks(text, 3)
    return f"{ticks}{language}\n{text}\n{ticks}"


def _ticks(text: str, fewest: int) -> str:
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", text))])
