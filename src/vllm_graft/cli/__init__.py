"""The `graft` command."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from vllm_graft.cli.output import Output
from vllm_graft.cli.parser import parse
from vllm_graft.errors import GraftError, Problem

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. Returns 0 if done, 1 if the kit or a check failed, 2 for bad usage."""
    args = parse(sys.argv[1:] if argv is None else list(argv))
    given = [
        *(("--kit", kit) for kit in args.kits),
        ("--python", args.python),
        ("--site", args.site),
    ]
    options = [str(word) for option in given if option[1] for word in option]
    output = Output(as_json=args.json, options=options)
    takes_operands = args.command in ("add", "capture", "check", "rebase", "verify", "warm")
    again = "run the command again" if takes_operands else f"run `graft {args.command}`"
    try:
        exit_code: int = args.run(args, output)
        sys.stdout.flush()
    except GraftError as error:
        output.failure(error.problems)
        return error.exit_code
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        hint = f"check that path, its permissions and its disk, then {again}"
        output.failure([Problem(error.strerror or str(error), hint, file=error.filename)])
        return 1
    except KeyboardInterrupt:
        output.failure([Problem("interrupted", again if takes_operands else "run `graft status`")])
        return _INTERRUPTED
    return exit_code
