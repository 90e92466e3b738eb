"""Writes the difference between files as a git diff."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from contextlib import suppress

from vllm_graft.errors import GraftError, refusal
from vllm_graft.install.diffs import lay_diff
from vllm_graft.install.lines import split_lines
from vllm_graft.install.tree import File, Overlay, Tree
from vllm_graft.kit import Diff, Header
from vllm_graft.kit.text import encode

Files = dict[str, File | None]
"""New content by path. None is a file that is deleted."""

_CONTEXTS = (3, 10, 100, 100_000)


def render_diff(before: Tree, files: Mapping[str, File | None]) -> bytes:
    """A diff that takes `before` to `files`, with as much context as `apply` needs to place it."""
    for context in _CONTEXTS:
        parts = (file_diff(path, before.read(path), files[path], context) for path in sorted(files))
        content = encode("".join(parts))
        attempt = Overlay(before)
        with suppress(GraftError):
            lay_diff(attempt, Diff("", None, Header(), content), ())
            if all(same(attempt.read(path), file) for path, file in files.items()):
                return content
    raise refusal(
        f"no diff gives the new content of {', '.join(files)}",
        "put the file in vendor_overrides/ instead, then run `graft pin`",
    )


def file_diff(path: str, old: File | None, new: File | None, context: int = 3) -> str:
    header = f"diff --git a/{path} b/{path}\n"
    if old is None or new is None:
        header += f"{'deleted' if old else 'new'} file mode {_git_mode(old or new)}\n"
    elif _git_mode(old) != _git_mode(new):
        header += f"old mode {_git_mode(old)}\nnew mode {_git_mode(new)}\n"
    name = f"{path}\t" if " " in path else path
    names = (f"a/{name}" if old else "/dev/null", f"b/{name}" if new else "/dev/null")
    lines = difflib.unified_diff(lines_of(old), lines_of(new), *names, n=context)
    no_newline = "\n\\ No newline at end of file\n"
    return header + "".join(line if line.endswith("\n") else line + no_newline for line in lines)


def lines_of(file: File | None) -> list[str]:
    return split_lines(file.data) if file else []


def same(one: File | None, other: File | None) -> bool:
    """Whether a diff between the two would be empty."""
    if one is None or other is None:
        return one is other
    return one.data == other.data and _git_mode(one) == _git_mode(other)


def differing(tree: Tree, files: Mapping[str, File | None]) -> Files:
    return {path: file for path, file in files.items() if not same(file, tree.read(path))}


def _git_mode(file: File | None) -> str:
    return "100755" if file and file.mode & 0o100 else "100644"
