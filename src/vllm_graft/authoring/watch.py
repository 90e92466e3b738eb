"""Finds a change's missing symbols while a rebase is under way, and the kit is half carried."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from vllm_graft.authoring.check import carry
from vllm_graft.authoring.crossing import Crossing
from vllm_graft.kit import Change, Override
from vllm_graft.symbols.gaps import Gap
from vllm_graft.symbols.index import Index
from vllm_graft.symbols.seam import Effect, index_of


class Watch:
    """`effects` are those of the changes that have crossed, and `lower` of the kits beneath."""

    def __init__(
        self,
        crossing: Crossing,
        changes: Sequence[Change],
        pins: Mapping[str, str],
        lower: Sequence[Effect],
    ) -> None:
        self.crossing = crossing
        self.effects: list[Effect] = []
        self.lower = lower
        self._changes, self._pins = changes, pins
        self._forecast: Index | None = None

    def accept(self, effect: Effect) -> None:
        self.effects.append(effect)

    def gaps(self, effect: Effect) -> list[Gap]:
        """Those of the next change that no other change fills."""
        release = self.crossing.new.name
        gaps = effect.gaps(index_of(self.crossing.tree, [effect]), release)
        # The whole kit is carried ahead once, and again only to confirm a stop.
        if gaps and self._forecast:
            gaps = effect.gaps(self._forecast, release)
        if gaps:
            self._forecast = self._carried_ahead(effect)
            gaps = effect.gaps(self._forecast, release)
        return gaps

    def _carried_ahead(self, effect: Effect) -> Index:
        ahead = Crossing(self.crossing.new, lambda: self.crossing.history, self.crossing.tree)
        effects = [*self.effects, effect]
        for change in self._changes[len(effects) :]:
            ahead.accept(effects[-1].change, effects[-1].files)
            target = change.target if isinstance(change, Override) else ""
            carried = carry(ahead, change, self._pins.get(target), always_merge=False)
            effects.append(carried.effect or Effect(change, ahead.tree, {}))
        return index_of(ahead.new.tree, [*self.lower, *effects])
