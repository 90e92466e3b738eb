"""What a stack holds and does not apply on a release, so that none of it goes unsaid."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from vllm_graft.kit.model import Kit
from vllm_graft.kit.stack import Stack
from vllm_graft.kit.unused import unused_files


@dataclass(frozen=True)
class LeftOut:
    """`state` is `left out` of this release, `displaced`, `disabled`, or `ignored` as no change."""

    kit: str
    name: str
    state: str
    reason: str


def left_out(stack: Stack, release: str) -> list[LeftOut]:
    """All but the files in other releases' folders."""
    return [
        LeftOut(layer.name, *found)
        for layer in stack.layers
        for found in _left_out_of(layer.kit, release)
    ]


def _left_out_of(kit: Kit, release: str) -> Iterator[tuple[str, str, str]]:
    running = {change.name for change in kit.changes_for(release)}
    for change in (*kit.overrides, *kit.diffs):
        if change.name in running or change.release not in (None, release):
            continue
        if change.applies_to(release):
            yield change.name, "displaced", f"vLLM {release} has a version of its own"
        else:
            yield change.name, "left out", f"it is for vLLM {', '.join(change.header.releases)}"
    for name in kit.disabled:
        yield name, "disabled", ""
    for name in unused_files(kit):
        yield name, "ignored", ""
