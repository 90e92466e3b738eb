"""All that `graft check` has to say of a kit on a release."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from vllm_graft.authoring.check import check
from vllm_graft.authoring.stock import Release
from vllm_graft.authoring.verdicts import Carried
from vllm_graft.errors import GraftError, Problem
from vllm_graft.install.operations import Warn
from vllm_graft.install.plan import plan_stack
from vllm_graft.kit.stack import Stack
from vllm_graft.symbols import seam
from vllm_graft.symbols.changed import Changed, changed_symbols
from vllm_graft.symbols.gaps import Gap
from vllm_graft.symbols.index import Index
from vllm_graft.symbols.syntax import collector_paused


@dataclass(frozen=True)
class Review:
    """`runtime` are the gaps of our runtime, and `refusals` what else would stop `apply` today.

    `old` is the release that the last kit is carried from, and `behind` are the kits before it
    that were not written for `new` either.
    """

    old: str | None
    new: str
    findings: list[Carried]
    runtime: list[Gap]
    changed: list[Changed]
    refusals: list[Problem]
    behind: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        is_sound = all(finding.fits and not finding.gaps for finding in self.findings)
        return is_sound and not (self.runtime or self.refusals)

    @property
    def totals(self) -> str:
        counts = Counter(finding.verdict.value for finding in self.findings)
        totals = ", ".join(f"{n} {verdict}" for verdict, n in counts.items()) or "No changes"
        stops = sum(finding.action == "stop" for finding in self.findings) + bool(self.runtime)
        return totals + (f" ({stops} for you to settle)" if stops else "")


@collector_paused()
def review(stack: Stack, olds: Sequence[Release | None], new: Release, warn: Warn) -> Review:
    """`olds` has, for each kit, the release that it was written for, or None if that is `new`."""
    findings: list[Carried] = []
    effects: list[seam.Effect] = []
    changed: list[Changed] = []
    for depth, (layer, old) in enumerate(zip(stack.layers, olds, strict=True)):
        below, start = Stack(stack.layers[:depth]), seam.index_of(new.tree, effects).tree
        with stack.blaming(layer.name):
            own = check(layer.kit, old, new, warn, below, start)
        if new.name in (layer.kit.releases or [new.name]):
            for finding in own:
                if finding.action == "keep" and not finding.change.applies_to(new.name):
                    finding.notes.append(f"it is left out on vLLM {new.name} as the kit stands")
        own_effects = [finding.effect for finding in own if finding.effect]
        for effect in own_effects:
            effect.kit = layer.name if stack.layers[1:] else None
        changed += changed_between(own_effects, old, new, warn) if old else []
        findings += own
        effects += own_effects
    index = seam.index_of(new.tree, effects)
    for finding in findings:
        finding.set_gaps(finding.effect.gaps(index, new.name) if finding.effect else [])
    runtime = seam.runtime_gaps(index, new.name)
    seam.warn_of_unparsed(index, warn)
    behind = tuple(name for name, old in zip(stack.below.names, olds, strict=False) if old)
    refusals, last = _refusals(stack, new, findings), olds[-1]
    return Review(
        last.name if last else None, new.name, findings, runtime, changed, refusals, behind
    )


def changed_between(
    effects: Iterable[seam.Effect], old: Release, new: Release, warn: Warn
) -> list[Changed]:
    declared = seam.declarations(effects)
    packages = seam.packages_of(symbol for symbol, _ in declared)
    try:
        indexes = (Index(release.tree, neighbours=packages) for release in (old, new))
        return changed_symbols(declared, *indexes) if declared else []
    except GraftError as error:
        warn(f"vLLM {old.name} cannot be read, so changed symbols are not shown: {error}")
        return []


def _refusals(stack: Stack, new: Release, findings: list[Carried]) -> list[Problem]:
    """A change that does not fit has said so itself."""
    try:
        stack.changes_for(new.name)
        if all(finding.fits for finding in findings):
            plan_stack(stack, new.tree, new.name)
    except GraftError as error:
        return list(error.problems)
    return []
