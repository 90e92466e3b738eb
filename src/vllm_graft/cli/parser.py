"""The command line's grammar and help."""

from __future__ import annotations

import argparse
import contextlib
from pathlib import Path

from vllm_graft.cli import commands
from vllm_graft.cli.prove import prove

_EPILOG = "Exit status: 0 done, 1 the kit does not fit or the check failed, 2 bad usage."


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        # Imported here because it takes longer than a whole `graft status`.
        from importlib import metadata

        try:
            print(f"graft {metadata.version('vllm-graft')}")
        except metadata.PackageNotFoundError:
            print("graft (source checkout)")
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="graft",
        description="Patch an installed vLLM with a kit of overrides and diffs, all or nothing.",
        epilog=_EPILOG,
    )
    parser.add_argument("-V", "--version", action=_Version, nargs=0, help="show graft's version")
    _add_common_options(parser)
    subparsers = parser.add_subparsers(
        title="commands", dest="command", metavar="COMMAND", required=True
    )

    def add(run: commands.Command) -> argparse.ArgumentParser:
        # Without defaults of its own, a command keeps the options that were given before it.
        command = subparsers.add_parser(
            run.__name__,
            help=run.__doc__,
            description=run.__doc__,
            epilog=_EPILOG,
            argument_default=argparse.SUPPRESS,
        )
        command.set_defaults(run=run)
        _add_common_options(command)
        return command

    apply, revert = add(commands.apply), add(commands.revert)
    add(commands.status).add_argument(
        "--url", default=None, help="ask the server there, with the key in VLLM_API_KEY if set"
    )
    add(commands.pin)
    _add_prove_options(add(prove))
    apply.add_argument(
        "-n", "--dry-run", action="store_true", default=False, help="check the kit, write nothing"
    )
    for command in (apply, revert):
        command.add_argument(
            "--force", action="store_true", default=False, help="discard edits to managed files"
        )
    return parser


def _add_prove_options(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "changes", nargs="*", metavar="CHANGE", default=[], help="its path or name (default: all)"
    )
    command.add_argument(
        "--isolate", action="store_true", default=False, help="give each proof its own process"
    )
    command.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=_seconds,
        default=900,
        help="give up on a test after this long (default: 900)",
    )
    command.add_argument(
        "-v", "--verbose", action="store_true", default=False, help="show pytest's output"
    )


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")


def _add_common_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--kit",
        metavar="DIR",
        type=Path,
        help="the kit (default: the current folder if it is one, else the kit shipped with graft)",
    )
    target = parser.add_mutually_exclusive_group()
    target.add_argument(
        "--python", metavar="PATH", help="the interpreter that runs vLLM (default: graft's own)"
    )
    target.add_argument("--site", metavar="DIR", type=Path, help="the folder that holds vllm/")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
