"""The `capture` command."""

from __future__ import annotations

import posixpath
from argparse import Namespace
from pathlib import Path

from vllm_graft.authoring import capture as capturing
from vllm_graft.authoring.drafts import kit_or_empty
from vllm_graft.authoring.install_edits import editing_install
from vllm_graft.authoring.stock import Release, open_release
from vllm_graft.cli.common import chosen_install, count, heading, kits_below, summary
from vllm_graft.cli.kit_editing import locked_kit_folder
from vllm_graft.cli.output import BOLD, GREEN, YELLOW, Output
from vllm_graft.errors import Problem, UsageError
from vllm_graft.kit.text import decode


def capture(args: Namespace, output: Output) -> int:
    install = chosen_install(args, output)
    within = [_in_package(path, install.site) for path in args.paths]
    wheel = Release(install.release, install.release, output.status)
    if args.wheel:
        wheel = open_release(args.wheel, output.status, output.warn)
    with (
        locked_kit_folder(args, output, may_create=True) as root,
        editing_install(install, wheel, output.warn) as edited,
    ):
        kit = kit_or_empty(root)
        below = kits_below(args)
        heading(output, install, below.plus(kit))
        found = capturing.capture(
            kit, edited, args.name, within, args.message, dry_run=args.dry_run, below=below
        )

    for path, state in found.states.items():
        output.row(state, GREEN, path)
    for path, reason in found.left_out.items():
        output.row("left out", YELLOW, f"{path}: {reason}")
    text = decode(found.diff.content) if found.diff else None
    if args.dry_run and text:
        output.line(text.removesuffix("\n"))
    changes = ", ".join(name for name in found.written if not name.endswith(("~", "/series")))
    verb = "Would capture" if args.dry_run else "Captured"
    files = count(len(found.states), "file")
    output.line(f"{verb} {files} in {changes}" if changes else "The kit has these edits", BOLD)
    if found.diff and found.refreshed and not found.diff.release and len(kit.releases) > 1:
        output.warn(f"other releases share {found.diff.name}: run `graft check` on each")
    output.data(
        summary(install, below.plus(kit), ok=True)
        | {
            "change": found.diff and found.diff.name,
            "refreshed": found.refreshed,
            "files": found.states,
            "left_out": found.left_out,
            "written": found.written,
            "diff": text,
            "digest": found.digest,
            "dry_run": args.dry_run,
        }
    )
    return 0


def _in_package(typed: str, site: Path) -> str:
    """A path from the current folder, or from the folder that holds `vllm/`, as graft names it."""
    full = Path(typed).absolute()
    full = full.parent.resolve() / full.name
    path = posixpath.normpath(full.relative_to(site) if full.is_relative_to(site) else typed)
    top = path.partition("/")[0]
    if not (top.isidentifier() and (site / top).is_dir()):
        hint = "pass a path that starts with vllm/, or with a package beside it"
        raise UsageError(Problem(f"{typed} is not in {site / 'vllm'}", hint))
    return path
