"""The `add` command."""

from __future__ import annotations

import re
import shlex
from argparse import Namespace
from dataclasses import asdict, replace
from pathlib import Path

from vllm_graft.authoring import add as adding
from vllm_graft.authoring import recut_state
from vllm_graft.authoring.drafts import diff_file_name, kit_or_empty
from vllm_graft.authoring.origins import STANDARD_INPUT, read_source, shown
from vllm_graft.authoring.stock import Release, installed_release
from vllm_graft.cli import recut
from vllm_graft.cli.common import chosen_install, kits_below
from vllm_graft.cli.kit_editing import locked_kit_folder
from vllm_graft.cli.output import BOLD, DIM, GREEN, Output
from vllm_graft.cli.releases import named_release
from vllm_graft.errors import GraftError, Problem, UsageError, refusal
from vllm_graft.install.hunks import REFRESH
from vllm_graft.install.operations import reading

_APPLY = re.compile(r"`graft apply[^`]*`")


def add(args: Namespace, output: Output) -> int:
    if (args.source is None) != bool(args.step):
        message = "add takes a diff, or one of --continue and --abort"
        raise UsageError(Problem(message, "run `graft add --help`"))
    if args.step:
        return _step(args, output)
    if args.source == STANDARD_INPUT and not args.name:
        raise UsageError(Problem("a diff on standard input has no name", "pass --name NAME"))
    file_name = args.name and diff_file_name(args.name)
    release = _checked_against(args, output)
    with locked_kit_folder(args, output, may_create=True) as root:
        kit = kit_or_empty(root)
        with output.progress(f"Downloading {shown(args.source)}") as progress:
            incoming = read_source(args.source, progress)
        incoming = replace(incoming, file_name=file_name or incoming.file_name)
        output.line(f"Kit in {kit.root}, for vLLM {release.name}", DIM)
        options = {
            name: getattr(args, name) for name in ("shared", "replace", "exclude", "dry_run")
        }
        try:
            if args.old:
                added = recut.begin(args, output, kit, incoming, release)
            else:
                below = kits_below(args)
                added = adding.add(
                    kit, incoming, release.tree, release.name, below=below, **options
                )
        except GraftError as error:
            ours = [_to_add_again(p, incoming.file_name, args) for p in error.problems]
            raise type(error)(*ours) from None
    _report(args, output, added, kit.root, release.name, incoming.origin)
    return 0


def _step(args: Namespace, output: Output) -> int:
    with locked_kit_folder(args, output, may_create=True) as root:
        if args.step == "continue":
            added, release = recut.go_on(args, output, kit_or_empty(root))
            _report(args, output, added, root, release.name, added.change.name)
            return 0
        if not (root / recut_state.FOLDER).exists():
            raise refusal("no diff is being re-cut", "run `graft add FILE --from RELEASE`")
        recut_state.clear(root)
    output.line("Aborted. The kit is as it was", BOLD)
    output.data({"ok": True, "kit": str(root), "state": "aborted"})
    return 0


def _report(
    args: Namespace, output: Output, added: adding.Added, root: Path, release: str, origin: str
) -> None:
    change = added.change
    notes = [*change.notes, *(f"excluded {path}" for path in added.excluded)]
    output.row(added.state, GREEN, change.name, notes)
    done = "Would add" if args.dry_run else "Added"
    verb = "The kit already has" if added.state == "unchanged" else done
    source = origin.rpartition(", ")[0] or origin
    output.line(
        f"{verb} {source}" + (f" as {diff_file_name(args.name)}" if args.name else ""), BOLD
    )
    for warning in added.warnings:
        output.warn(warning)
    fields = {"kit": str(root), "release": release, "dry_run": args.dry_run}
    fields |= {"origin": origin, "state": added.state, "excluded": added.excluded}
    output.data({"ok": True, **fields, "change": asdict(change)})
    if not (args.json or args.dry_run or added.state == "unchanged"):
        output.hint("run `graft apply`")


def _checked_against(args: Namespace, output: Output) -> Release:
    if args.release:
        return named_release(args, output, args.release)
    try:
        install = chosen_install(args, output)
    except GraftError as error:
        hints = (replace(p, hint=f"{p.hint}; or pass --release RELEASE") for p in error.problems)
        raise type(error)(*hints) from None
    if args.old:
        # As `--continue` will read it.
        return installed_release(install, output.status, output.warn)
    with reading(install, output.warn) as snapshot:
        return Release(install.release, str(install.site), output.status, snapshot)


def _to_add_again(problem: Problem, file_name: str, args: Namespace) -> Problem:
    """The planner's hints end in `graft apply`, but this diff is not in the kit yet."""
    if f"/{problem.change}".endswith(f"/{file_name}"):
        if problem.hint == REFRESH:
            way = f"if it was made for another release, run `{_command(args)} --from RELEASE`"
            return replace(problem, hint=f"{way}; else refresh it, then run `{_command(args)}`")
        hint = _APPLY.sub(lambda _: f"`{_command(args)}`", problem.hint)
        hint = hint.replace("take that file out of the diff", "leave that file out with --exclude")
        return replace(
            problem, hint=hint.replace("remove it from the kit", "check the diff's paths")
        )
    return problem


def _command(args: Namespace) -> str:
    values = [("--name", args.name), ("--release", args.release), ("--from", args.old)]
    values += [("--exclude", pattern) for pattern in args.exclude]
    words = [word for option in values if option[1] for word in option]
    words += [f"--{flag}" for flag in ("shared", "replace") if getattr(args, flag)]
    return shlex.join(["graft", "add", shown(args.source), *words])
