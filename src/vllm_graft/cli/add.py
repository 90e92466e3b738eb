"""The `add` command."""

from __future__ import annotations

import re
import shlex
from argparse import Namespace
from dataclasses import asdict, replace

from vllm_graft.authoring import add as adding
from vllm_graft.authoring.drafts import diff_file_name, kit_or_empty
from vllm_graft.authoring.origins import STANDARD_INPUT, read_source, shown
from vllm_graft.authoring.stock import open_release
from vllm_graft.cli.common import chosen_install
from vllm_graft.cli.kit_editing import locked_kit_folder
from vllm_graft.cli.output import BOLD, DIM, GREEN, Output
from vllm_graft.errors import GraftError, Problem, UsageError
from vllm_graft.install.operations import reading
from vllm_graft.install.tree import Tree

_APPLY = re.compile(r"`graft apply[^`]*`")


def add(args: Namespace, output: Output) -> int:
    if args.source == STANDARD_INPUT and not args.name:
        raise UsageError(Problem("a diff on standard input has no name", "pass --name NAME"))
    file_name = args.name and diff_file_name(args.name)
    release, stock = _checked_against(args, output)
    with locked_kit_folder(args, output, may_create=True) as root:
        kit = kit_or_empty(root)
        with output.progress(f"Downloading {shown(args.source)}") as progress:
            incoming = read_source(args.source, progress)
        incoming = replace(incoming, file_name=file_name or incoming.file_name)
        output.line(f"Kit in {kit.root}, for vLLM {release}", DIM)
        options = {
            name: getattr(args, name) for name in ("shared", "replace", "exclude", "dry_run")
        }
        try:
            added = adding.add(kit, incoming, stock, release, **options)
        except GraftError as error:
            ours = [_to_add_again(p, incoming.file_name, args) for p in error.problems]
            raise type(error)(*ours) from None

    change = added.change
    notes = [*change.notes, *(f"excluded {path}" for path in added.excluded)]
    output.row(added.state, GREEN, change.name, notes)
    done = "Would add" if args.dry_run else "Added"
    verb = "The kit already has" if added.state == "unchanged" else done
    source = incoming.origin.rpartition(", ")[0] or incoming.origin
    output.line(f"{verb} {source}" + (f" as {file_name}" if file_name else ""), BOLD)
    for warning in added.warnings:
        output.warn(warning)
    fields = {"kit": str(kit.root), "release": release, "dry_run": args.dry_run}
    fields |= {"origin": incoming.origin, "state": added.state, "excluded": added.excluded}
    output.data({"ok": True, **fields, "change": asdict(change)})
    if not (args.json or args.dry_run or added.state == "unchanged"):
        output.hint("run `graft apply`")
    return 0


def _checked_against(args: Namespace, output: Output) -> tuple[str, Tree]:
    if args.release:
        release = open_release(args.release, output.status, output.warn)
        return release.name, release.tree
    try:
        install = chosen_install(args, output)
    except GraftError as error:
        hints = (replace(p, hint=f"{p.hint}; or pass --release RELEASE") for p in error.problems)
        raise type(error)(*hints) from None
    with reading(install, output.warn) as snapshot:
        return install.release, snapshot


def _to_add_again(problem: Problem, file_name: str, args: Namespace) -> Problem:
    """The planner's hints end in `graft apply`, but this diff is not in the kit yet."""
    if f"/{problem.change}".endswith(f"/{file_name}"):
        hint = _APPLY.sub(lambda _: f"`{_command(args)}`", problem.hint)
        hint = hint.replace("take that file out of the diff", "leave that file out with --exclude")
        return replace(
            problem, hint=hint.replace("remove it from the kit", "check the diff's paths")
        )
    return problem


def _command(args: Namespace) -> str:
    values = [("--name", args.name), ("--release", args.release)]
    values += [("--exclude", pattern) for pattern in args.exclude]
    words = [word for option in values if option[1] for word in option]
    words += [f"--{flag}" for flag in ("shared", "replace") if getattr(args, flag)]
    return shlex.join(["graft", "add", shown(args.source), *words])
