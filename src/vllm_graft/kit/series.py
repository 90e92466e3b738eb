"""Orders the diffs of one folder, by its quilt-style `series` file or else by name."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from vllm_graft.errors import GraftError, Problem
from vllm_graft.kit.text import decode, entries, without_comment

SERIES_FILE = "series"

# The strip level is accepted and not needed: paths are resolved against the install.
_OPTION = re.compile(r"\s(-p\s?\d+|-pab|-R)(?=\s|$)")
_OTHER_OPTION = re.compile(r"\s(--?\w+)")


class Series(NamedTuple):
    """`names` are in order. `disabled` diffs are in the folder, and commented out."""

    names: list[str]
    reverse: frozenset[str] = frozenset()
    disabled: tuple[str, ...] = ()


def is_diff_name(name: str) -> bool:
    return name.lower().endswith((".patch", ".diff"))


def read_series(content: bytes, files: Sequence[str], prefix: str) -> Series:
    """A `series`, which must name each diff among `files` once. `prefix` is their folder's path."""
    folder, present = prefix or "the kit's folder", set(files)
    listed: dict[str, bool] = {}
    faults: list[tuple[str, str]] = []
    for number, entry in entries(content):
        name = listed_name(entry)
        if name in listed:
            faults.append((f"line {number} lists {name} again", "remove that line"))
        elif name in present:
            listed[name] = "-R" in _OPTION.findall(entry)
        elif option := _OTHER_OPTION.search(name):
            fault = f"line {number} has the option {option[1]}, which is not supported"
            faults.append((fault, "rewrite the diff so that it needs no option"))
        else:
            fault = f"line {number} lists {name}, which is not in {folder}"
            faults.append((fault, "add the file or remove that line"))
    comments = (line.strip().lstrip("#") for line in decode(content).splitlines())
    commented_out = {listed_name(without_comment(comment)) for comment in comments}
    unlisted = [name for name in files if name not in listed]
    faults = faults or [
        (f"{name} is in {folder} but is not listed", "list it or move it out of the folder")
        for name in unlisted
        if is_diff_name(name) and name not in commented_out
    ]
    if faults:
        place = prefix + SERIES_FILE
        raise GraftError(
            *(Problem(fault, f"{fix}, then run `graft apply`", place) for fault, fix in faults)
        )
    reverse = frozenset(name for name, is_reversed in listed.items() if is_reversed)
    return Series(list(listed), reverse, tuple(n for n in unlisted if n in commented_out))


def series_line(name: str) -> str:
    """The entry that lists a file, whose name alone might read as a comment."""
    return f"./{name}" if name.startswith("#") else name


def listed_name(entry: str) -> str:
    return _OPTION.sub("", entry).strip().replace("\\", "/").removeprefix("./")
