"""The `check` command and its table."""

from __future__ import annotations

import shlex
from argparse import Namespace
from collections import Counter

from vllm_graft.authoring import check as checking
from vllm_graft.authoring.markdown import render_report
from vllm_graft.authoring.stock import LATEST, open_release
from vllm_graft.authoring.verdicts import Carried, Verdict
from vllm_graft.cli.common import chosen_kit
from vllm_graft.cli.output import BOLD, DIM, GREEN, RED, YELLOW, Output
from vllm_graft.cli.releases import old_release
from vllm_graft.errors import Problem, UsageError

_WIDTH = max(len(verdict.value) for verdict in Verdict) + 2
_SHORT_DIFF_LINES = 20
_STYLES = {"keep": GREEN, "drop": GREEN, "merge": YELLOW, "stop": RED}
_ACTIONS = {"merge": "rebase merges it", "stop": "rebase stops here for you"}


def check(args: Namespace, output: Output) -> int:
    if args.markdown and args.json:
        raise UsageError(
            Problem("--markdown and --json both choose the output", "pass one of them")
        )
    kit = chosen_kit(args)
    new = open_release(args.release, output.status, output.warn)
    old = old_release(args, output, kit, new.name, may_be_new=True)
    findings = checking.check(kit, old, new, output.warn)

    counts = Counter(finding.verdict.value for finding in findings)
    totals = ", ".join(f"{number} {verdict}" for verdict, number in counts.items()) or "No changes"
    if stops := sum(finding.action == "stop" for finding in findings):
        totals += f" ({stops} for you to settle)"
    if args.markdown:
        output.line(render_report(findings, old.name if old else None, new.name, totals))
    else:
        output.line(f"Kit in {kit.root}", DIM)
        output.line(f"vLLM {old.name} -> {new.name}" if old else f"vLLM {new.name}", DIM)
        for finding in findings:
            _print_finding(output, finding, verbose=args.verbose)
        output.line(totals, BOLD)
    ok = all(finding.fits for finding in findings)
    fields = {"kit": str(kit.root), "from": old and old.name, "release": new.name}
    output.data({"ok": ok, **fields, "changes": [_fields(finding) for finding in findings]})
    if old and not args.json:
        words = [new.name if args.release == LATEST else args.release]
        words += ["--from", args.old] if args.old else []
        output.hint(f"run `graft rebase {shlex.join(words)}` to carry the kit over")
    elif not (ok or args.json):
        output.hint("correct those changes, or pass --from with the release that they fit")
    return 0 if ok else 1


def _print_finding(output: Output, finding: Carried, *, verbose: bool) -> None:
    notes = list(finding.notes if verbose else finding.main_notes)
    diff = finding.upstream_diff.partition("\n@@")
    lines = "".join(diff[1:]).strip("\n").split("\n") if diff[1] else []
    if verbose or len(lines) <= _SHORT_DIFF_LINES:
        notes += [f"| {line}" for line in lines]
    if finding.action in _ACTIONS:
        notes.append(_ACTIONS[finding.action])
    output.row(finding.verdict.value, _STYLES[finding.action], finding.change.name, notes, _WIDTH)


def _fields(finding: Carried) -> dict[str, object]:
    return {
        "name": finding.change.name,
        "form": finding.change.form,
        "verdict": finding.verdict.value,
        "fits": finding.fits,
        "rebase": finding.action,
        "notes": finding.notes,
        "renames": finding.renames,
        "upstream_diff": finding.upstream_diff or None,
    }
