"""One function a command: its docstring is its help, and it returns the exit status."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from vllm_graft import install as engine
from vllm_graft.cli.common import chosen_install, chosen_kit, count, heading, summary
from vllm_graft.cli.output import BOLD, DIM, GREEN, RED, YELLOW, Output
from vllm_graft.kit import is_kit, read_kit
from vllm_graft.kit.lock import LOCK_FILE

Command = Callable[[Namespace, Output], int]

_VERDICTS = {
    "applied": ("The install matches the kit", None),
    "stock": ("The kit is not applied", "run `graft apply`"),
    "outdated": ("The install holds another kit", "run `graft apply`"),
    "modified": (
        "Managed files have changed since the kit was applied",
        "keep the edits with `graft capture NAME`, or discard them with `graft apply --force`",
    ),
    "interrupted": (
        "A run of graft was interrupted, and vLLM may refuse to start",
        "run `graft apply` or `graft revert`",
    ),
}


def apply(args: Namespace, output: Output) -> int:
    """bring the install to exactly stock + this kit, or change nothing"""
    kit, install = chosen_kit(args), chosen_install(args, output)
    heading(output, install, kit)
    outcome = engine.apply(install, kit, output.warn, dry_run=args.dry_run, force=args.force)
    plan = outcome.plan
    assert plan is not None
    for change in plan.changes:
        label = ("present", YELLOW) if change.name in plan.redundant else (change.form, GREEN)
        output.row(*label, change.name, change.notes)
    for name in kit.disabled:
        output.row("disabled", DIM, name)
    for change in outcome.removed:
        output.row("removed", RED, change.name)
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
            "disabled": kit.disabled,
            "removed": [change.name for change in outcome.removed],
        }
    )
    return 0


def revert(args: Namespace, output: Output) -> int:
    """restore the stock tree byte for byte"""
    install = chosen_install(args, output)
    heading(output, install, None)
    outcome = engine.revert(install, output.warn, force=args.force)
    for change in outcome.removed:
        output.row("removed", RED, change.name)
    output.line("Restored the stock tree" if outcome.changed else "Already stock", BOLD)
    removed = [change.name for change in outcome.removed]
    output.data(summary(install, None, ok=True) | {"changed": outcome.changed, "removed": removed})
    return 0


def status(args: Namespace, output: Output) -> int:
    """compare the install with the kit, or ask a running server about every worker"""
    if args.url is not None:
        from vllm_graft.cli.server_status import server_status

        return server_status(args, output)
    kit, install = chosen_kit(args), chosen_install(args, output)
    heading(output, install, kit)
    found = engine.status(install, kit, output.warn)
    for change in found.changes:
        style = GREEN if change.state == "applied" else YELLOW
        output.row(change.state, style, change.name, change.notes)
    for file in found.files:
        if file.state != "ok":
            output.row(file.state, RED, file.path)
    verdict, hint = _VERDICTS[found.state]
    output.line(f"{verdict}: {found.digest}" if found.digest else verdict, BOLD)
    output.data(summary(install, kit, ok=hint is None) | asdict(found))
    if hint and not args.json:
        output.hint(hint)
    return 1 if hint else 0


def pin(args: Namespace, output: Output) -> int:
    """record in graft.lock the stock file that each override replaces"""
    # No fallback to the shipped kit: this command writes to the one that it is given.
    kit, install = read_kit((args.kit or Path.cwd()).resolve()), chosen_install(args, output)
    heading(output, install, kit)
    was_kit = is_kit(kit.root)
    from vllm_graft.symbols.seam import require_symbols

    require_symbols(install, kit, output.warn)
    pins = engine.pin(install, kit, output.warn)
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
    output.data(summary(install, kit, ok=True) | fields)
    return 0
