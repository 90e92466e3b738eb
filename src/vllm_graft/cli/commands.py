"""One function a command: its docstring is its help, and it returns the exit status."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path

from vllm_graft import install as engine
from vllm_graft.cli.common import (
    chosen_install,
    chosen_stack,
    count,
    folder_to_write,
    heading,
    kits_below,
    summary,
)
from vllm_graft.cli.output import BOLD, DIM, GREEN, RED, YELLOW, Output
from vllm_graft.install.state import AppliedChange
from vllm_graft.install.status import ChangeStatus
from vllm_graft.kit import Stack, is_kit, read_kit
from vllm_graft.kit.finding import enclosing_kit
from vllm_graft.kit.folders import loose_diff_files
from vllm_graft.kit.left_out import LeftOut, left_out
from vllm_graft.kit.lock import LOCK_FILE

Command = Callable[[Namespace, Output], int]

_MOST_IGNORED = 20
_VERDICTS = {
    "applied": ("The install matches the kit", None),
    "stock": ("The kit is not applied", "run `graft apply`"),
    "outdated": ("The install holds another kit", "run `graft apply`"),
    "modified": (
        "Managed files have changed since the kit was applied",
        "keep the edits with `graft capture NAME`, or discard them with `graft apply --force`",
    ),
    "altered": (
        "The kit is applied, and other files are not as their wheel shipped them",
        "keep the edits with `graft capture NAME`, or reinstall the package and run `graft apply`",
    ),
    "interrupted": (
        "A run of graft was interrupted, and vLLM may refuse to start",
        "run `graft apply` or `graft revert`",
    ),
}


def apply(args: Namespace, output: Output) -> int:
    """bring the install to exactly stock + this kit, or change nothing"""
    kit, install = chosen_stack(args), chosen_install(args, output)
    heading(output, install, kit)
    if not args.kits and not enclosing_kit(Path.cwd()) and loose_diff_files(Path.cwd()):
        output.warn("this folder holds diffs, and is not a kit until `graft pin` has run in it")
    outcome = engine.apply(install, kit, output.warn, dry_run=args.dry_run, force=args.force)
    plan = outcome.plan
    assert plan is not None
    present, unused = set(plan.redundant), left_out(kit, install.release)
    for change in plan.changes:
        name = kit.label(change.kit, change.name)
        output.row(
            *("present", YELLOW) if name in present else (change.form, GREEN), name, change.notes
        )
    _print_left_out(output, kit, unused)
    removed = _labels(outcome.removed, outcome.earlier_kits, kit.names)
    for name in removed:
        output.row("removed", RED, name)
    verb = (
        "Already applied:" if not outcome.changed else "Would apply" if args.dry_run else "Applied"
    )
    output.line(f"{verb} {count(len(plan.changes), 'change')}, kit {plan.digest}", BOLD)
    output.data(
        summary(install, kit, ok=True)
        | {
            "digest": plan.digest,
            "dry_run": args.dry_run,
            "changed": outcome.changed,
            "changes": [asdict(change) for change in plan.changes],
            "present": plan.redundant,
            "disabled": [kit.label(f.kit, f.name) for f in unused if f.state == "disabled"],
            "left_out": [asdict(found) for found in unused],
            "removed": removed,
        }
    )
    return 0


def revert(args: Namespace, output: Output) -> int:
    """restore the stock tree byte for byte"""
    install = chosen_install(args, output)
    heading(output, install, None)
    outcome = engine.revert(install, output.warn, force=args.force)
    removed = _labels(outcome.removed, outcome.earlier_kits)
    for name in removed:
        output.row("removed", RED, name)
    output.line("Restored the stock tree" if outcome.changed else "Already stock", BOLD)
    output.data(summary(install, None, ok=True) | {"changed": outcome.changed, "removed": removed})
    return 0


def status(args: Namespace, output: Output) -> int:
    """compare the install with the kit, or ask a running server about every worker"""
    if args.url is not None:
        from vllm_graft.cli.server_status import server_status

        return server_status(args, output)
    kit, install = chosen_stack(args), chosen_install(args, output)
    heading(output, install, kit)
    found = engine.status(install, kit, output.warn, every_file=args.all)
    names = _labels(found.changes, found.applied_kits, kit.names)
    for change, name in zip(found.changes, names, strict=True):
        output.row(change.state, GREEN if change.state == "applied" else YELLOW, name, change.notes)
    _print_left_out(output, kit, found.left_out)
    for file in found.files:
        if file.state != "ok":
            output.row(file.state, RED, file.path)
    verdict, hint = _VERDICTS[found.state]
    if found.state == "outdated" and len(found.applied_kits) > len(kit.layers):
        verdict = f"The install holds the stack {' + '.join(found.applied_kits)}"
        hint = "pass --kit for each of those, or run `graft apply` to keep only what is given here"
    output.line(f"{verdict}: {found.digest}" if found.digest else verdict, BOLD)
    output.data(summary(install, kit, ok=hint is None) | asdict(found))
    if hint and not args.json:
        output.hint(hint)
    return 1 if hint else 0


def pin(args: Namespace, output: Output) -> int:
    """record in graft.lock the stock file that each override replaces"""
    kit, install = read_kit(folder_to_write(args)), chosen_install(args, output)
    stack = kits_below(args).plus(kit)
    heading(output, install, stack)
    was_kit = is_kit(kit.root)
    from vllm_graft.symbols.seam import require_symbols

    require_symbols(install, stack, output.warn)
    pins = engine.pin(install, stack, output.warn)
    for pinned in pins:
        output.row(pinned.state, DIM if pinned.state == "unchanged" else GREEN, pinned.path)
    changed = not was_kit or any(pinned.state != "unchanged" for pinned in pins)
    if not was_kit:
        contents = f"{count(len(kit.overrides), 'override')} and {count(len(kit.diffs), 'diff')}"
        output.line(f"The folder is now a kit of {contents}", BOLD)
    elif changed:
        output.line(f"Wrote {LOCK_FILE}", BOLD)
    else:
        output.line("Already pinned" if pins else "No override replaces a stock file", BOLD)
    fields = {"changed": changed, "pins": [asdict(pinned) for pinned in pins]}
    output.data(summary(install, stack, ok=True) | fields)
    return 0


def _labels(changes: Sequence[AppliedChange | ChangeStatus], *stacks: Sequence[str]) -> list[str]:
    """The changes' names, with their kits' if any of these stacks has several."""
    is_stacked = any(names[1:] for names in stacks)
    return [f"{c.kit}: {c.name}" if is_stacked and c.kit else c.name for c in changes]


def _print_left_out(output: Output, stack: Stack, unused: Sequence[LeftOut]) -> None:
    ignored = [found for found in unused if found.state == "ignored"]
    for found in (*(f for f in unused if f.state != "ignored"), *ignored[:_MOST_IGNORED]):
        reason = found.reason and f" ({found.reason})"
        output.row(found.state, DIM, stack.label(found.kit, found.name) + reason)
    if rest := len(ignored[_MOST_IGNORED:]):
        output.row("ignored", DIM, f"{rest:,} more, which --json lists")
