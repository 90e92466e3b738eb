"""The `rebase` command."""

from __future__ import annotations

import os
from argparse import Namespace
from collections import Counter
from contextlib import suppress
from dataclasses import asdict

from vllm_graft.authoring import rebase as rebasing
from vllm_graft.authoring import rebase_state
from vllm_graft.authoring.rebase_state import DEPENDS, FOLDER, UPSTREAM_DIFF, RebaseState
from vllm_graft.authoring.rebased_kit import Crossed
from vllm_graft.authoring.stock import Release, open_release
from vllm_graft.authoring.verdicts import Carried, Verdict
from vllm_graft.cli.check import print_changed
from vllm_graft.cli.common import count, kits_below
from vllm_graft.cli.kit_editing import locked_kit_folder
from vllm_graft.cli.output import BOLD, DIM, GREEN, RED, YELLOW, Output
from vllm_graft.cli.releases import named_release, old_release, with_installed_neighbours
from vllm_graft.errors import GraftError, Problem, UsageError, refusal
from vllm_graft.install.overrides import extends_stock
from vllm_graft.kit import Kit, Override, read_kit
from vllm_graft.symbols.seam import way_out

_WAYS_ON = "`graft rebase --continue`, `graft rebase --skip` or `graft rebase --abort`"


def rebase(args: Namespace, output: Output) -> int:
    if bool(args.release) == bool(args.step) or (args.step and args.old):
        message = "rebase takes a release, or one of --continue, --skip and --abort"
        raise UsageError(Problem(message, "run `graft rebase --help`"))
    with locked_kit_folder(args, output, may_create=False) as root:
        # A run that was killed may leave the folder without its state.
        mark = FOLDER if args.step == "abort" else rebase_state.STATE_FILE
        if args.step and not (root / mark).exists():
            hint = "start one with `graft rebase RELEASE`"
            if (root / FOLDER).exists():
                hint = f"run `graft rebase --abort` to clear what one has left in {FOLDER}/"
            raise refusal("no rebase is in progress", hint)
        if args.step == "abort":
            rebase_state.clear(root)
            output.line("Aborted. The kit is as it was", BOLD)
            output.data({"ok": True, "kit": str(root), "state": "aborted"})
            return 0
        kit = read_kit(root)
        state, old, new = _begun(args, output, kit)
        output.line(f"Kit in {root}", DIM)
        output.line(f"vLLM {old.name} -> {new.name}", DIM)
        progress = rebasing.rebase(
            kit, old, new, state, skip=args.step == "skip", warn=output.warn, below=kits_below(args)
        )

    for item in progress.crossed[progress.earlier :]:
        style = GREEN if item.files else YELLOW
        output.row(item.outcome, style, item.carried.change.name, _notes(item))
    for changed in progress.changed:
        print_changed(output, changed, verbose=False)
    ok = not (progress.stop or progress.missing)
    if progress.stop:
        _print_stop(output, kit, progress, progress.stop, show_hint=not args.json)
    else:
        _print_end(output, kit, progress, new, show_hint=not args.json)
    output.data(
        {
            "ok": ok,
            "kit": str(kit.root),
            "from": old.name,
            "release": new.name,
            "state": "stopped" if progress.stop else "done",
            "changes": [
                _fields(item.carried) | {"outcome": item.outcome} for item in progress.crossed
            ],
            "stop": progress.stop and _fields(progress.stop) | {"files": _to_edit(progress.stop)},
            "written": progress.written,
            "changed_symbols": [asdict(changed) for changed in progress.changed],
            "missing": [asdict(problem) for problem in progress.missing],
        }
    )
    return 0 if ok else 1


def _begun(args: Namespace, output: Output, kit: Kit) -> tuple[RebaseState, Release, Release]:
    if state := RebaseState.load(kit.root):
        if not args.step:
            at = f", stopped at {state.stop}" if state.stop else ""
            raise refusal(f"a rebase to {state.new[0]} is in progress{at}", f"run {_WAYS_ON}")
        # The old release may have been read from an install that has been upgraded since.
        first = _reopened(output, *state.old) or Release(state.old[0], state.old[0], output.status)
        second = _reopened(output, *state.new)
        if second is None:
            fault = f"{state.new[1]} no longer holds vLLM {state.new[0]}"
            raise refusal(fault, f"put it back, then run {_WAYS_ON}")
        first, second = (with_installed_neighbours(args, output, r) for r in (first, second))
        return state, first, second
    new = named_release(args, output, args.release)
    old = old_release(args, output, kit, new.name, may_be_new=False)
    if old is None or old.name == new.name:
        message = f"nothing names a release, other than {new.name}, that the kit was written for"
        raise UsageError(Problem(message, "pass --from RELEASE"))
    return RebaseState([old.name, old.source], [new.name, new.source]), old, new


def _reopened(output: Output, name: str, source: str) -> Release | None:
    with suppress(GraftError):
        release = open_release(source, output.status, output.warn)
        if release.name == name:
            return release
    return None


def _notes(item: Crossed) -> list[str]:
    carried = item.carried
    if carried.verdict is Verdict.UPSTREAM:
        return ["the release has all of it"]
    if carried.verdict is Verdict.PARTLY_UPSTREAM:
        return ["the release has part of it", *carried.main_notes]
    return [f"{old} is now {new}" for old, new in carried.renames.items() if item.files]


def _print_stop(
    output: Output, kit: Kit, progress: rebasing.Progress, stop: Carried, *, show_hint: bool
) -> None:
    is_review = isinstance(stop.change, Override) and extends_stock(stop.change)
    label = "missing" if stop.gaps else "review" if is_review else "conflict"
    output.row(label, RED, stop.change.name, stop.main_notes)
    output.line(f"Stopped at change {len(progress.crossed) + 1} of {progress.total}", BOLD)
    to_read = [UPSTREAM_DIFF] if stop.upstream_diff else []
    for label, paths in (("read", to_read), ("edit", _to_edit(stop))):
        for path in paths:
            nearby = os.path.relpath(kit.root / path)
            output.row(label, DIM, str(kit.root / path) if nearby.startswith("..") else nearby)
    if show_hint:
        task = (
            "check that the override still suits the release" if is_review else "resolve each file"
        )
        for hint in {way_out(gap) for gap in stop.gaps if gap.file.startswith("vllm_graft/")}:
            output.hint(hint)
        output.hint(f"{task}, then run `graft rebase --continue`")
        output.hint(
            "or drop this change with `graft rebase --skip`, or give up with `graft rebase --abort`"
        )


def _print_end(
    output: Output, kit: Kit, progress: rebasing.Progress, new: Release, *, show_hint: bool
) -> None:
    outcomes = Counter(item.outcome for item in progress.crossed)
    totals = "".join(f", {number} {outcome}" for outcome, number in outcomes.items())
    output.line(f"Rebased {count(progress.total, 'change')} onto vLLM {new.name}{totals}", BOLD)
    if not kit.releases and read_kit(kit.root).releases:
        output.warn(
            "the kit now has release folders, and refuses a release that it was not fitted to"
        )
    for problem in progress.missing:
        output.row("missing", RED, str(problem))
    if show_hint and progress.missing:
        output.hint(progress.missing[0].hint)
    elif show_hint:
        has_proofs = any(
            item.files and item.carried.change.header.proofs for item in progress.crossed
        )
        first = f"install vllm=={new.name}, then "
        if new.source != new.name:
            first = "" if os.path.isdir(new.source) else f"install {new.source}, then "
        output.hint(f"{first}run `graft {'prove' if has_proofs else 'apply'}`")


def _fields(carried: Carried) -> dict[str, object]:
    return {
        "name": carried.change.name,
        "verdict": carried.verdict.value,
        "notes": carried.all_notes,
    }


def _to_edit(stop: Carried) -> list[str]:
    paths = [f"{FOLDER}/{path}" for path in stop.to_edit]
    if any(not gap.file for gap in stop.gaps):
        is_override = isinstance(stop.change, Override)
        paths += [f"{FOLDER}/{path}" for path in stop.files] if is_override else [DEPENDS]
    return list(dict.fromkeys(paths))
