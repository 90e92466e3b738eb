"""`graft add --from`, and its `--continue` and `--abort`."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from vllm_graft.authoring import recut_state
from vllm_graft.authoring.add import Added, stored
from vllm_graft.authoring.origins import Incoming
from vllm_graft.authoring.recut import Recut
from vllm_graft.authoring.recut_state import ABORT, FOLDER
from vllm_graft.authoring.stock import Release
from vllm_graft.cli.common import kits_below
from vllm_graft.cli.output import Output
from vllm_graft.cli.releases import named_release
from vllm_graft.errors import GraftError, Problem, refusal
from vllm_graft.kit import Kit


def begin(args: Namespace, output: Output, kit: Kit, incoming: Incoming, new: Release) -> Added:
    if (kit.root / FOLDER).exists():
        raise refusal("another diff is being re-cut", f"run `graft add --continue`, or {ABORT}")
    source = Path(args.source).resolve()
    diff = next((d for d in kit.diffs if (kit.root / d.name).resolve() == source), None)
    excluded: list[str] = []
    if diff is None or args.name or args.exclude:
        folder = new.name if new.name in kit.releases and not args.shared else None
        diff, excluded = stored(kit, incoming, folder, args.exclude)
        if (kit.root / diff.name).exists() and not args.replace:
            hint = "pass --replace to update it, or --name to keep both"
            raise refusal("the kit has another diff of this name", hint, change=diff.name)
    old = named_release(args, output, args.old)
    recut = Recut(kit, kits_below(args), diff, old.name, new)
    carried = recut.carry(old)
    if not carried.unsettled:
        return recut.store(carried.files, excluded, dry_run=args.dry_run)

    hint = "run it without --dry-run to get the files with their conflicts"
    if not args.dry_run:
        recut_state.lay_out(
            kit.root, diff, old.name, new.source, excluded, recut.before(), carried.files
        )
        hint = f"resolve each in {kit.root / FOLDER}, then run `graft add --continue`; or {ABORT}"
    raise GraftError(*(Problem(note, hint, diff.name) for note in carried.main_notes))


def go_on(args: Namespace, output: Output, kit: Kit) -> tuple[Added, Release]:
    state = recut_state.load(kit.root)
    new = named_release(args, output, state.new)
    recut = Recut(kit, kits_below(args), state.diff, state.old, new)
    files = recut_state.read_back(kit.root, state, recut.before())
    try:
        added = recut.store(files, state.excluded, dry_run=args.dry_run)
    except GraftError as error:
        hint = f"edit the files in {FOLDER}/, then run `graft add --continue`; or {ABORT}"
        raise GraftError(*(replace(problem, hint=hint) for problem in error.problems)) from None
    if not args.dry_run:
        recut_state.clear(kit.root)
    return added, new
