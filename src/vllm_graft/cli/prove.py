"""The `prove` command and its table."""

from __future__ import annotations

import os
import signal
import sys
from argparse import Namespace
from collections import Counter
from dataclasses import asdict

from vllm_graft.authoring import prove as proving
from vllm_graft.authoring.runner import Runner
from vllm_graft.cli.common import chosen_install, chosen_stack, heading, summary
from vllm_graft.cli.output import BOLD, DIM, GREEN, RED, YELLOW, Output

_STYLES = {"proven": GREEN, "not run": YELLOW, "no proof": DIM}
_HINTS = {
    "retire": "remove a change that stock no longer needs, or make its proof show the fault",
    "invalid": "on stock, a proof must reach an assertion that fails, or make vLLM's code raise",
    "failing": "`graft prove --verbose` shows all that pytest prints",
}
_STRICT_HINT = (
    "make each proof run, or narrow its change's Releases field; "
    'a skip for want of hardware gives a reason that starts with "missing hardware"'
)


def prove(args: Namespace, output: Output) -> int:
    kit, install = chosen_stack(args), chosen_install(args, output)
    heading(output, install, kit)
    python = args.python or sys.executable
    runner = Runner(
        python=os.path.abspath(python) if os.sep in python else python,  # pytest runs in the kit.
        kit=kit.top.root,
        timeout=args.timeout,
        search_path=(install.site,) if args.site else (),
        isolate=args.isolate,
        verbose=args.verbose,
    )
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        findings = proving.prove(
            install, kit, args.changes, runner, output.warn, lambda text: output.line(text, DIM)
        )
    finally:
        signal.signal(signal.SIGTERM, previous)

    output.row("verdict", BOLD, f"{'stock':<9}{'patched':<9}change")
    refused = [f for f in findings if args.strict and f.unexcused]
    for finding in findings:
        name = kit.label(finding.kit, finding.change)
        _print_finding(output, finding, name, finding in refused)
    counts = Counter(finding.verdict for finding in findings)
    totals = ", ".join(f"{number} {verdict}" for verdict, number in counts.items())
    output.line(totals or "The kit has no changes for this release", BOLD)
    ok = not refused and all(verdict in proving.ACCEPTED for verdict in counts)
    output.data(summary(install, kit, ok=ok) | {"proofs": [asdict(f) for f in findings]})
    for verdict in counts:
        if verdict in _HINTS and not args.json:
            output.hint(_HINTS[verdict])
    if refused and not args.json:
        output.hint(_STRICT_HINT)
    return 0 if ok else 1


def _print_finding(output: Output, finding: proving.Finding, name: str, is_refused: bool) -> None:
    results = (finding.stock, finding.patched)
    outcomes = "".join(f"{result.outcome if result else '-':<9}" for result in results)
    notes = [f"{finding.proof}: {finding.reason}"] if finding.reason else []
    culprit = {"invalid": finding.stock, "failing": finding.patched}.get(finding.verdict)
    if culprit:
        notes += [f"| {line}" for line in culprit.trace.splitlines()]
    if is_refused:
        notes.append(f"--strict does not accept this skip: {finding.unexcused}")
    style = RED if is_refused else _STYLES.get(finding.verdict, RED)
    output.row(finding.verdict, style, outcomes + name, notes)
