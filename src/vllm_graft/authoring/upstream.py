"""Says what a new release changed in a file that an override replaces."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Iterator

from vllm_graft.authoring.render import lines_of
from vllm_graft.install.tree import File

_LIST_WIDTH = 50


def describe(diff: str, old: File, new: File) -> list[str]:
    """A count of `diff`'s lines, and the functions and classes in which they fall."""
    marks = [line[:1] for line in diff.partition("\n@@")[2].split("\n")]
    notes = [f"upstream added {marks.count('+')} and removed {marks.count('-')} of its lines"]
    before, after = _definitions(old), _definitions(new)
    groups = {
        "removed": [name for name in before if name not in after],
        "changed": [name for name in after if before.get(name, after[name]) != after[name]],
        "added": [name for name in after if name not in before],
    }
    for label, names in groups.items() if before and after else ():
        names = [
            name for name in names if name.rpartition(".")[0] not in names or label == "changed"
        ]
        if names:
            shown = [name for n, name in enumerate(names) if len("".join(names[:n])) < _LIST_WIDTH]
            more = f" and {len(names) - len(shown)} more" if shown != names else ""
            notes.append(f"{label}: {', '.join(shown)}{more}")
    return notes


def _definitions(file: File) -> dict[str, list[str]]:
    """The lines of each function and method, and those of each class outside its methods."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = ast.parse(file.data)
    except (SyntaxError, ValueError, RecursionError):
        return {}
    lines = lines_of(file)
    owners = {number: name for name, span in _spans(module.body, "") for number in span}
    found: dict[str, list[str]] = {}
    for number, line in enumerate(lines, start=1):
        if number in owners and line.strip():
            found.setdefault(owners[number], []).append(line)
    return found


def _spans(body: list[ast.stmt], prefix: str) -> Iterator[tuple[str, range]]:
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            first = min(part.lineno for part in (node, *node.decorator_list))
            yield prefix + node.name, range(first, (node.end_lineno or first) + 1)
        if isinstance(node, ast.ClassDef):
            yield from _spans(node.body, f"{prefix}{node.name}.")
