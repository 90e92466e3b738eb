"""Lays a change out for the user to carry, where there is no old release to merge from."""

from __future__ import annotations

from vllm_graft.authoring.crossing import Crossing
from vllm_graft.authoring.merge import Side, conflict
from vllm_graft.authoring.verdicts import Carried
from vllm_graft.install.loader import HOOKED_FILE
from vllm_graft.install.overrides import extends_stock
from vllm_graft.install.tree import File
from vllm_graft.kit import Override
from vllm_graft.kit.text import decode, encode


def leave_to_the_user(crossing: Crossing, carried: Carried) -> None:
    """Conflict markers keep the rebase from going on until someone has looked."""
    change, upstream = carried.change, f"vLLM {crossing.new.name}"
    path = change.target if isinstance(change, Override) else carried.failed_at or HOOKED_FILE
    now = crossing.tree.read(path) or File(b"")
    if not isinstance(change, Override):
        whole_diff = Side(change.name, encode(decode(change.content)))
        data = conflict(Side(upstream, b""), whole_diff) + now.data
        carried.notes.append(f"{path}: make the edits of the diff at its top, in every file")
    elif extends_stock(change):
        data = change.content
    else:
        data = conflict(Side(upstream, now.data), Side(change.name, change.content))
    carried.files, carried.unsettled = {path: File(data, now.mode)}, [path]
