"""`graft check`: a verdict for each change on another release. Writes nothing to the kit."""

from __future__ import annotations

from contextlib import suppress

from vllm_graft.authoring.carry_diff import carry_diff
from vllm_graft.authoring.carry_override import carry_override
from vllm_graft.authoring.crossing import Crossing
from vllm_graft.authoring.history import History, extends
from vllm_graft.authoring.merge import can_merge
from vllm_graft.authoring.stock import Release
from vllm_graft.authoring.verdicts import Carried
from vllm_graft.errors import GraftError
from vllm_graft.install.neighbours import placed
from vllm_graft.install.operations import Warn
from vllm_graft.install.plan import beneath
from vllm_graft.install.tree import Tree
from vllm_graft.kit import Change, Diff, Kit, Override
from vllm_graft.kit.lock import Pins, read_pins
from vllm_graft.kit.stack import Stack
from vllm_graft.symbols.seam import Effect

ALONE = Stack()


def check(
    kit: Kit,
    old: Release | None,
    new: Release,
    warn: Warn,
    below: Stack = ALONE,
    start: Tree | None = None,
) -> list[Carried]:
    """Judge the changes that the kit has for `old`, or for `new` itself if that is None.

    `start` is what the kits `below` make of the new release.
    """
    written_for = (old or new).name
    kit = placed(kit, new.tree)
    changes, pins = kit.changes_for(written_for), read_pins(kit.root)

    def recall() -> History | None:
        loss = "verdicts come without a three-way merge"
        if old is None:
            return None
        if not can_merge():
            warn(f"git is not on PATH, so {loss}")
            return None
        try:
            history = history_on(old, kit, below)
        except GraftError as error:
            warn(f"vLLM {old.name} cannot be read, so {loss}: {error}")
            return None
        for name in dict.fromkeys(problem.change for problem in history.problems):
            warn(f"{name} does not fit vLLM {old.name} either")
        return history

    crossing = Crossing(new, recall, start)
    hashes = pinned_hashes(pins, written_for, new)
    findings: list[Carried] = []
    first_failures: dict[str, str] = {}
    for change in changes:
        pin = hashes.get(change.target) if isinstance(change, Override) else None
        carried = carry(crossing, change, pin, always_merge=False)
        # A change may fail only because it builds on one that failed before it.
        causes = dict.fromkeys(filter(None, map(first_failures.get, carried.unsettled)))
        carried.notes += (f"it may depend on {cause}, which did not cross" for cause in causes)
        if carried.unsettled and (step := crossing.step(change)) and step.changed:
            for path in carried.unsettled:
                first_failures.setdefault(path, change.name)
        crossing.accept(change, carried.effect.files if carried.effect else {})
        findings.append(carried)
    return findings


def history_on(old: Release, kit: Kit, below: Stack) -> History:
    """If the kits below do not fit that release, this one cannot have been written on them."""
    start = None
    with suppress(GraftError):
        start = beneath(below, old.tree, old.name) if below.layers else None
    changes = placed(kit, old.tree).changes_for(old.name)
    return History(changes, old.tree, old.name, read_pins(kit.root), start)


def pinned_hashes(pins: Pins, old: str, new: Release) -> dict[str, str]:
    """By path, the old release's pin. Where it has none, any pin of the new file holds."""
    hashes = {path: sha256 for (release, path), sha256 in pins.items() if release == old}
    for (_, path), sha256 in pins.items():
        if path not in hashes and (file := new.tree.read(path)) and file.sha256 == sha256:
            hashes[path] = sha256
    return hashes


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
