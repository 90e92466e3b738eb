"""The `check` command and its table."""

from __future__ import annotations

import shlex
from argparse import Namespace
from dataclasses import asdict

from vllm_graft.authoring.markdown import render_review
from vllm_graft.authoring.review import Review, review
from vllm_graft.authoring.stock import LATEST
from vllm_graft.authoring.verdicts import Carried, Verdict
from vllm_graft.cli.common import chosen_stack
from vllm_graft.cli.output import BOLD, DIM, GREEN, RED, YELLOW, Output
from vllm_graft.cli.releases import named_release, old_release
from vllm_graft.errors import Problem, UsageError
from vllm_graft.kit.stack import SHIPPED
from vllm_graft.symbols.changed import Changed
from vllm_graft.symbols.seam import RUNTIME, way_out

_WIDTH = max(len(verdict.value) for verdict in Verdict) + 2
_SHORT_DIFF_LINES = 20
_STYLES = {"keep": GREEN, "drop": GREEN, "merge": YELLOW, "stop": RED}
_ACTIONS = {"merge": "rebase merges it", "stop": "rebase stops here for you"}


def check(args: Namespace, output: Output) -> int:
    if args.markdown and args.json:
        raise UsageError(
            Problem("--markdown and --json both choose the output", "pass one of them")
        )
    stack = chosen_stack(args)
    kit, new = (
        stack.top,
        named_release(args, output, args.release),
    )
    # --from speaks of the last kit, as it does in a rebase.
    unsaid = Namespace(**vars(args) | {"old": None})
    olds = [
        old_release(unsaid, output, k.kit, new.name, may_be_new=True) for k in stack.below.layers
    ]
    olds.append(old_release(args, output, kit, new.name, may_be_new=True))
    found = review(stack, olds, new, output.warn)
    if args.markdown:
        output.line(render_review(found))
    else:
        for layer in stack.layers:
            name = f"{layer.name} " if stack.layers[1:] else ""
            output.line(f"Kit {name}in {layer.kit.root}", DIM)
        _print_review(output, found, verbose=args.verbose)
    output.data(
        {
            "ok": found.ok,
            "kit": str(kit.root),
            "from": found.old,
            "release": new.name,
            "changes": [_fields(finding, stack.names[-1]) for finding in found.findings],
            "runtime": {"missing": [asdict(gap) for gap in found.runtime]},
            "changed_symbols": [asdict(changed) for changed in found.changed],
            "refusals": [asdict(problem) for problem in found.refusals],
        }
    )
    for hint in () if args.json else _hints(args, found, is_fitted=new.name in kit.releases):
        output.hint(hint)
    return 0 if found.ok else 1


def print_changed(output: Output, changed: Changed, *, verbose: bool, width: int = 10) -> None:
    lines = _hunk_lines(changed.diff)
    if not verbose and len(lines) > _SHORT_DIFF_LINES:
        rest = f"{len(lines) - _SHORT_DIFF_LINES} more lines, which `graft check --verbose` prints"
        lines[_SHORT_DIFF_LINES:] = [rest]
    notes = [f"used by {', '.join(changed.used_by)}", *lines]
    output.row("changed", YELLOW, changed.symbol, notes, width)


def _hints(args: Namespace, found: Review, *, is_fitted: bool) -> list[str]:
    gaps = [*found.runtime, *(gap for finding in found.findings for gap in finding.gaps)]
    # A rebase stops at a change that lacks a symbol, but cannot mend our own package.
    hints = [way_out(gap) for gap in gaps if gap.file.startswith("vllm_graft/") or not found.old]
    for name in found.behind if not found.ok else ():
        way = (
            "use a vllm-graft that was" if name == SHIPPED else f"first rebase {name}, until it is"
        )
        hints.append(f"{way} fitted to vLLM {found.new}")
    if found.old and is_fitted:
        hints.append(
            f"the kit has its own changes for vLLM {found.new}: leave out --from for those"
        )
    elif found.old:
        words = [found.new if args.release == LATEST else args.release]
        words += ["--from", args.old] if args.old else []
        hints.append(f"run `graft rebase {shlex.join(words)}` to carry the kit over")
    elif not all(finding.fits for finding in found.findings):
        hints.append("correct those changes, or pass --from with the release that they fit")
    elif not found.behind:
        hints += (problem.hint for problem in found.refusals)
    return list(dict.fromkeys(hints))


def _print_review(output: Output, found: Review, *, verbose: bool) -> None:
    output.line(f"vLLM {found.old} -> {found.new}" if found.old else f"vLLM {found.new}", DIM)
    for changed in found.changed:
        print_changed(output, changed, verbose=verbose, width=_WIDTH)
    for finding in found.findings:
        notes = finding.all_notes if verbose else finding.main_notes
        lines = _hunk_lines(finding.upstream_diff)
        notes += lines if verbose or len(lines) <= _SHORT_DIFF_LINES else []
        notes += [_ACTIONS[finding.action]] if finding.action in _ACTIONS else []
        output.row(finding.verdict.value, _STYLES[finding.action], finding.label, notes, _WIDTH)
    if found.runtime:
        output.row(Verdict.MISSING.value, RED, RUNTIME, list(map(str, found.runtime)), _WIDTH)
    if found.refusals:
        notes = list(map(str, found.refusals))
        output.row("refused", RED, "`graft apply` would refuse this release", notes, _WIDTH)
    output.line(found.totals, BOLD)


def _hunk_lines(diff: str) -> list[str]:
    _, first, rest = diff.partition("\n@@")
    return [f"| {line}" for line in (first + rest).strip("\n").split("\n")] if first else []


def _fields(finding: Carried, only_kit: str) -> dict[str, object]:
    return {
        "name": finding.change.name,
        "kit": (finding.effect and finding.effect.kit) or only_kit,
        "form": finding.change.form,
        "verdict": finding.verdict.value,
        "fits": finding.fits,
        "rebase": finding.action,
        "notes": finding.all_notes,
        "missing": [asdict(gap) for gap in finding.gaps],
        "renames": finding.renames,
        "upstream_diff": finding.upstream_diff or None,
    }
