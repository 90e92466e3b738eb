"""Orders the diffs of one folder, by its quilt-style `series` file or else by name."""

import re
from collections.abc import Sequence

from vllm_graft.errors import GraftError, Problem
from vllm_graft.kit.text import entries

SERIES_FILE = "series"

# The strip level is accepted and not needed: paths are resolved against the install.
_STRIP_OPTION = re.compile(r"\s+-p\s*\d+$")
_OTHER_OPTION = re.compile(r"\s(-\w+)")


def is_diff_name(name: str) -> bool:
    return name.lower().endswith((".patch", ".diff"))


def order_by_series(series: bytes, files: Sequence[str], folder: str) -> list[str]:
    """The names in `series`, which must hold each diff among `files` exactly once."""
    ordered: list[str] = []
    faults: list[tuple[str, str]] = []
    for number, entry in entries(series):
        name = _STRIP_OPTION.sub("", entry).removeprefix("./")
        if name in ordered:
            faults.append((f"line {number} lists {name} again", "remove that line"))
        elif name in files:
            ordered.append(name)
        elif option := _OTHER_OPTION.search(name):
            fault = f"line {number} has the option {option[1]}, which is not supported"
            faults.append((fault, "rewrite the diff so that it needs no option"))
        else:
            fault = f"line {number} lists {name}, which is not in {folder}/"
            faults.append((fault, "add the file or remove that line"))
    if not faults:
        faults = [
            (f"{name} is in {folder}/ but is not listed", "list it or move it out of the folder")
            for name in files
            if is_diff_name(name) and name not in ordered
        ]
    if faults:
        place = f"{folder}/{SERIES_FILE}"
        raise GraftError(
            *(Problem(fault, f"{fix}, then run `graft apply`", place) for fault, fix in faults)
        )
    return ordered
