"""How help and mistakes on the command line look."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from vllm_graft.cli.output import Output
from vllm_graft.errors import Problem, UsageError

_UNKNOWN_COMMAND = re.compile(r"argument COMMAND: invalid choice: '(.*?)' \(choose from (.*)\)")


class _Layout(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=26)


class Parser(argparse.ArgumentParser):
    """Reports a mistake as graft reports any error, with the nearest word that it knows."""

    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=_Layout, allow_abbrev=False, **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        # argparse leaves a command's stray words to the top parser, which lacks its options.
        known, stray = super().parse_known_args(args, namespace)
        if stray:
            word = stray[0].partition("=")[0]
            self._refuse(f"unexpected argument {stray[0]!r}", word, [*self._option_string_actions])
        return known, stray

    def error(self, message: str) -> NoReturn:
        if unknown := _UNKNOWN_COMMAND.fullmatch(message):
            commands = re.findall(r"\w+", unknown[2])
            self._refuse(f"{unknown[1]!r} is not a graft command", unknown[1], commands)
        if message.endswith("required: COMMAND"):
            self.exit(UsageError.exit_code, self.format_help())
        self._refuse(message.replace("the following arguments are required:", "missing"))

    def _refuse(self, message: str, word: str = "", known: Sequence[str] = ()) -> NoReturn:
        from difflib import get_close_matches

        guess = "".join(f"did you mean {near}? " for near in get_close_matches(word, known, 1, 0.7))
        hint = f"{guess}`{self.prog} --help` lists the choices"
        Output(as_json=False).failure([Problem(message, hint)])
        self.exit(UsageError.exit_code)
