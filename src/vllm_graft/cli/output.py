"""Prints results to stdout and trouble to stderr, in colour only on a terminal."""

from __future__ import annotations

import json
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import TextIO

from vllm_graft.cli.notes import condensed
from vllm_graft.errors import Problem

BOLD, DIM, RED, GREEN, YELLOW, CYAN = "1", "2", "1;31", "32", "33", "36"

_SUGGESTED_COMMAND = re.compile(r"`graft [^`]+(?=`)")
_MOST_ERRORS = 50
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")


class Output:
    """With `as_json`, stdout gets one object and nothing else.

    `options` are repeated in each graft command that a hint suggests, so that it can be pasted.
    """

    def __init__(self, *, as_json: bool, options: Sequence[str] = ()) -> None:
        self._as_json = as_json
        self._options = "".join(f" {shlex.quote(option)}" for option in options)
        self._warnings: list[str] = []

    def line(self, text: str, style: str | None = None) -> None:
        if not self._as_json:
            _print(sys.stdout, (text, style))

    def row(
        self, label: str, style: str, text: str, notes: Sequence[str] = (), width: int = 10
    ) -> None:
        """One item of a list, with its notes beneath it."""
        if not self._as_json:
            _print(sys.stdout, (f"  {label:<{width}}", style), (text, None))
        for line in (part for note in condensed(notes) for part in note.split("\n")):
            self.line(f"{'':{width + 4}}{line}", DIM)

    def data(self, fields: Mapping[str, object]) -> None:
        if self._as_json:
            print(json.dumps({**fields, "warnings": self._warnings}, indent=2))

    def status(self, text: str) -> None:
        """What is taking time."""
        _print(sys.stderr, (text, DIM))

    @contextmanager
    def progress(self, text: str) -> Iterator[Callable[[int, int | None], None]]:
        """Gives a function to call with the bytes done and due. Draws only on a terminal."""
        drawn = False

        def draw(done: int, total: int | None) -> None:
            nonlocal drawn
            if sys.stderr.isatty() and os.getenv("TERM") != "dumb":
                if not drawn:
                    self.status(text)
                drawn = True
                due = f" of {total / 1000:,.0f}" if total else ""
                print(f"\r\x1b[K  {done / 1000:,.0f}{due} kB", end="", file=sys.stderr, flush=True)

        try:
            yield draw
        finally:
            if drawn:
                print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def warn(self, text: str) -> None:
        self._warnings.append(text)
        _print(sys.stderr, ("warning: ", YELLOW), (text, None))

    def hint(self, text: str) -> None:
        text = _SUGGESTED_COMMAND.sub(lambda command: command[0] + self._options, text)
        _print(sys.stderr, ("hint: ", CYAN), (text, None))

    def failure(self, problems: Sequence[Problem]) -> None:
        self.data({"ok": False, "errors": [asdict(problem) for problem in problems]})
        if len(problems) > _MOST_ERRORS:
            rest = f"{len(problems) - _MOST_ERRORS:,} more, which --json lists"
            problems = [*problems[:_MOST_ERRORS], Problem(rest, problems[_MOST_ERRORS - 1].hint)]
        for problem, following in zip(problems, [*problems[1:], None], strict=True):
            _print(sys.stderr, ("error: ", RED), (str(problem), None))
            if following is None or following.hint != problem.hint:
                self.hint(problem.hint)


def _print(stream: TextIO, *spans: tuple[str, str | None]) -> None:
    coloured = stream.isatty() and not os.environ.get("NO_COLOR") and os.getenv("TERM") != "dumb"
    encoding = stream.encoding or "utf-8"
    for text, style in spans:
        # Names and lines come from other people's diffs: show their odd characters as escapes.
        shown = _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)
        shown = shown.encode(encoding, "backslashreplace").decode(encoding)
        stream.write(f"\x1b[{style}m{shown}\x1b[0m" if coloured and style else shown)
    print(file=stream, flush=True)
