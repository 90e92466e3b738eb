"""`graft check`: a verdict for each change on another release. Writes nothing to the kit."""

from __future__ import annotations

from vllm_graft.authoring.carry_diff import carry_diff
from vllm_graft.authoring.carry_override import carry_override
from vllm_graft.authoring.crossing import Crossing
from vllm_graft.authoring.history import History, extends
from vllm_graft.authoring.merge import can_merge
from vllm_graft.authoring.stock import Release
from vllm_graft.authoring.verdicts import Carried
from vllm_graft.errors import GraftError
from vllm_graft.install.operations import Warn
from vllm_graft.kit import Change, Diff, Kit, Override
from vllm_graft.kit.lock import read_pins
from vllm_graft.symbols.seam import Effect


def check(kit: Kit, old: Release | None, new: Release, warn: Warn) -> list[Carried]:
    """Judge the changes that the kit has for `old`, or for `new` itself if that is None."""
    written_for = (old or new).name
    changes, pins = kit.changes_for(written_for), read_pins(kit.root)

    def recall() -> History | None:
        loss = "verdicts come without a three-way merge"
        if old is None:
            return None
        if not can_merge():
            warn(f"git is not on PATH, so {loss}")
            return None
        try:
            history = History(changes, old.tree, old.name, pins)
        except GraftError as error:
            warn(f"vLLM {old.name} cannot be read, so {loss}: {error}")
            return None
        for name in dict.fromkeys(problem.change for problem in history.problems):
            warn(f"{name} does not fit vLLM {old.name} either")
        return history

    crossing = Crossing(new, recall)
    findings: list[Carried] = []
    for change in changes:
        pin = pins.get((written_for, change.target)) if isinstance(change, Override) else None
        carried = carry(crossing, change, pin, always_merge=False)
        if carried.action == "stop":
            carried.notes += _causes(crossing, carried, findings)
        crossing.accept(change, carried.effect.files if carried.effect else {})
        findings.append(carried)
    return findings


def carry(crossing: Crossing, change: Change, pin: str | None, *, always_merge: bool) -> Carried:
    if isinstance(change, Override):
        carried = carry_override(crossing, change, pin)
    else:
        assert isinstance(change, Diff)
        carried = carry_diff(crossing, change, always_merge=always_merge)
    # An extending override that awaits review has no conflict markers.
    unsettled = set(carried.unsettled)
    settled = {
        path: file
        for path, file in carried.files.items()
        if path not in unsettled
        or (file and isinstance(change, Override) and extends(change, file))
    }
    carried.effect = Effect(change, crossing.tree, settled)
    return carried


def _causes(crossing: Crossing, carried: Carried, earlier: list[Carried]) -> list[str]:
    """A change may fail only because it builds on one that failed before it."""
    return [
        f"it may depend on {other.change.name}, which did not cross"
        for other in earlier
        if set(other.unsettled) & set(carried.unsettled)
        and (step := crossing.step(other.change))
        and step.changed
    ]
