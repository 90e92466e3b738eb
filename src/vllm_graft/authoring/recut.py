"""`graft add --from`: cuts a diff anew for another release, by three-way merge."""

from __future__ import annotations

from dataclasses import dataclass, replace

from vllm_graft.authoring import kit_files
from vllm_graft.authoring.add import Added, outcome
from vllm_graft.authoring.carry_diff import carry_diff
from vllm_graft.authoring.check import history_on
from vllm_graft.authoring.crossing import Crossing
from vllm_graft.authoring.drafts import new_diff, prefix_of, remembering, with_diff
from vllm_graft.authoring.headers import preamble, with_fields
from vllm_graft.authoring.history import History
from vllm_graft.authoring.render import Files, render_diff
from vllm_graft.authoring.stock import Release
from vllm_graft.authoring.verdicts import Carried
from vllm_graft.errors import GraftError, refusal
from vllm_graft.install.plan import beneath, plan_kit
from vllm_graft.install.tree import Tree
from vllm_graft.kit import Diff, Kit
from vllm_graft.kit.header import diff_header
from vllm_graft.kit.lock import read_pins
from vllm_graft.kit.ranges import covers
from vllm_graft.kit.stack import Stack


@dataclass(frozen=True)
class Recut:
    """`diff` is as it was made for the release `old`. It may be one that the kit has already."""

    kit: Kit
    below: Stack
    diff: Diff
    old: str
    new: Release

    def before(self) -> Tree:
        """The new release with the changes that come before the diff."""
        return beneath(self.below.plus(self._earlier(self.new.name)), self.new.tree, self.new.name)

    def carry(self, old: Release) -> Carried:
        if self.diff.reverse:
            hint = f"run `graft rebase {self.new.name}`"
            raise refusal("its series applies it in reverse", hint, change=self.diff.name)
        history = History([self.diff], old.tree, old.name, {})
        if history.problems and old.name in (self.kit.releases or [old.name]):
            # It may build on other changes of the kit.
            start = history_on(old, self._earlier(old.name), self.below).result
            history = History([self.diff], old.tree, old.name, {}, start)
        if history.problems:
            hint = f"it does not fit vLLM {old.name}: pass --from with the release that it is for"
            raise GraftError(*(replace(problem, hint=hint) for problem in history.problems))
        crossing = Crossing(self.new, lambda: history, self.before())
        return carry_diff(crossing, self.diff, always_merge=True)

    def store(self, files: Files, excluded: list[str], *, dry_run: bool) -> Added:
        """Write the diff that gives these files. The caller is `editing` the kit."""
        release, kit = self.new.name, self.kit
        if not files:
            hint = "leave it out, or limit it to other releases with a Releases field"
            raise refusal(f"vLLM {release} has all of it", hint, change=self.diff.name)
        diff = self._placed(preamble(self.diff.content) + render_diff(self.before(), files))
        draft, writes = with_diff(kit, diff)
        was = next((other for other in kit.diffs if other.name == diff.name), None)
        if was:
            writes[f"{was.name}~"] = was.content
        # Later diffs may have drifted too, and each is re-cut in its turn.
        so_far = _up_to(draft, diff, release, inclusive=True)
        plan = plan_kit(so_far, read_pins(kit.root), self.new.tree, release, self.below)
        is_last = draft.changes_for(release)[-1].name == diff.name
        if not dry_run:
            kit_files.commit_draft(draft, writes | (remembering(kit, release) if is_last else {}))
        state = "replaced" if was else "added"
        return outcome(so_far, diff, plan, self.new.tree, self.below, state, excluded)

    def _placed(self, content: bytes) -> Diff:
        """In a kit of several releases, the others keep the shared diff as it is."""
        diff, release = self.diff, self.new.name
        fields: dict[str, str | None] = {"Recut-From": f"vLLM {self.old}"}
        is_kits = any(other.name == diff.name for other in self.kit.diffs)
        if is_kits and diff.release != release and self.kit.releases - {release}:
            displaced = self.kit.displaced_by(diff) or (None if diff.release else diff)
            fields["Releases"] = None
            fields["Displaces"] = (
                displaced.name.removeprefix(prefix_of(displaced)) if displaced else None
            )
            name = diff.name.removeprefix(prefix_of(diff))
            return new_diff(self.kit, name, release, with_fields(content, fields))
        if diff.header.releases and not covers(diff.header.releases, release):
            fields["Releases"] = release
        content = with_fields(content, fields)
        return replace(diff, content=content, header=diff_header(content))

    def _earlier(self, release: str) -> Kit:
        return _up_to(self.kit, self.diff, release, inclusive=False)


def _up_to(kit: Kit, diff: Diff, release: str, *, inclusive: bool) -> Kit:
    """The kit for one release, without what comes after the diff or after the place it takes."""
    diffs = [change for change in kit.changes_for(release) if isinstance(change, Diff)]
    places = [(kit.displaced_by(other) or other).name for other in diffs]
    place = (kit.displaced_by(diff) or diff).name
    end = places.index(place) + inclusive if place in places else len(diffs)
    plain = (replace(d, header=replace(d.header, displaces="")) for d in diffs[:end])
    return replace(kit, diffs=tuple(plain))
