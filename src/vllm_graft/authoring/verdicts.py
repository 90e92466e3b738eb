"""What becomes of one change on another release."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum

from vllm_graft.authoring.render import Files
from vllm_graft.install.diffs import Moved, Present
from vllm_graft.kit import Change
from vllm_graft.symbols.gaps import Gap
from vllm_graft.symbols.seam import Effect


class Verdict(str, Enum):
    APPLIES = "applies"
    MOVED = "moved"
    UPSTREAM = "already upstream"
    PARTLY_UPSTREAM = "partly upstream"
    CONFLICTS = "conflicts"
    RENAMED = "target renamed"
    BASE_CHANGED = "base changed"
    MISSING = "missing symbol"


@dataclass
class Carried:
    """`fits` says that `apply` would take the change as it is written.

    `files` is its effect on the new release, and `unsettled` are those of them that someone must
    resolve or review. `upstream_diff` is what the release did to an override's stock file.
    `gaps` are the symbols that its `effect` needs and the release lacks. `failed_at` is the first
    file that a diff does not fit as it is written.
    """

    change: Change
    verdict: Verdict
    fits: bool = False
    notes: list[str] = field(default_factory=list)
    files: Files = field(default_factory=dict)
    unsettled: list[str] = field(default_factory=list)
    renames: dict[str, str] = field(default_factory=dict)
    upstream_diff: str = ""
    failed_at: str | None = None
    effect: Effect | None = None
    gaps: list[Gap] = field(default_factory=list)

    def set_gaps(self, gaps: list[Gap]) -> None:
        self.gaps = gaps
        if gaps and self.verdict is not Verdict.UPSTREAM:
            self.verdict = Verdict.MISSING

    @property
    def label(self) -> str:
        """The change's name, with its kit's in a stack of several."""
        return self.effect.label if self.effect else self.change.name

    @property
    def all_notes(self) -> list[str]:
        return [*map(str, self.gaps), *self.notes]

    @property
    def to_edit(self) -> list[str]:
        wanting = (gap.file for gap in self.gaps if gap.file in self.files)
        return list(dict.fromkeys((*self.unsettled, *wanting)))

    @property
    def main_notes(self) -> list[str]:
        """All but those on single hunks that moved or are there already."""
        return [note for note in self.all_notes if not isinstance(note, Moved | Present)]

    @property
    def action(self) -> str:
        """What `graft rebase` does: `keep`, `merge`, `drop`, or `stop` for the user."""
        if self.verdict is Verdict.UPSTREAM:
            return "drop"
        if self.unsettled or self.gaps or not (self.files or self.fits):
            return "stop"
        return "keep" if self.fits else "merge"
