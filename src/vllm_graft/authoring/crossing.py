"""The two releases between which a kit's changes are carried, one after another."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

from vllm_graft.authoring.history import History, extends, faults
from vllm_graft.authoring.merge import Side, conflict, merge
from vllm_graft.authoring.renames import Lines, Successors, has_left, has_lost
from vllm_graft.authoring.render import Files, differing, file_diff, lines_of
from vllm_graft.authoring.stock import Release
from vllm_graft.authoring.timeline import Timeline
from vllm_graft.authoring.verdicts import Carried
from vllm_graft.install.moves import holders
from vllm_graft.install.tree import File, Overlay, Tree
from vllm_graft.kit import Change, Override
from vllm_graft.kit.text import encode


class Crossing:
    """`tree` is the new release with the changes that have crossed so far.

    `recall` gives the old side, or None if it cannot be had. It is called only once a change needs
    it, as it may start a download. `start` is what other kits beneath make of the new release.
    """

    def __init__(
        self, new: Release, recall: Callable[[], History | None], start: Tree | None = None
    ) -> None:
        self.new = new
        self.timeline = Timeline(start or new.tree)
        self.tree = self.timeline.now
        self._recall = recall
        self._successors: dict[str, Successors] = {}

    @cached_property
    def history(self) -> History | None:
        return self._recall()

    def step(self, change: Change) -> Overlay | None:
        """The change on its old release."""
        return self.history.steps.get(change.name) if self.history else None

    def accept(self, change: Change, files: Files) -> None:
        if isinstance(change, Override):
            files = {path: f for path, f in files.items() if f and not extends(change, f)}
        self.timeline.advance(files)

    def follow(self, carried: Carried, path: str, was: File | None, anchors: Lines) -> None:
        """If the code of `path` is now in one other file, record that as a rename."""
        now = self.tree.read(path)
        is_gone = has_left(was, now)
        if not (is_gone or (was and has_lost(anchors, now))):
            return
        homes = self._successors_in(path.partition("/")[0]).of(path, was, anchors)
        if is_gone and len(homes) == 1:
            carried.renames[path] = homes[0]
            carried.notes.append(f"{path} is now {homes[0]}")
            return
        if is_gone and was and not homes:
            # It may have been folded into a file that both releases have.
            homes = holders(self.tree, path, lines_of(was), within=path.rpartition("/")[0])
        if homes:
            carried.notes.append(f"{path}: similar code is now in {' and '.join(homes[:3])}")

    def merge_file(self, carried: Carried, path: str, was: File | None, ours: File | None) -> None:
        """Repeat on the new release what took `path` from `was` to `ours`."""
        landing = carried.renames.get(path, path)
        now = self.tree.read(landing)
        upstream = Side(f"vLLM {self.new.name}", now.data if now else b"")
        kit = Side(carried.change.name, ours.data if ours else b"")
        result, trouble = ours, None
        if ours and now:
            data, conflicts = merge(was.data if was else b"", upstream, kit)
            result = File(data, now.mode if was and was.mode == ours.mode else ours.mode)
            if conflicts:
                trouble = f"{conflicts} conflict{'s' * (conflicts > 1)} with upstream's changes"
        elif ours and was:
            edits = Side(kit.label, encode(file_diff(path, was, ours)))
            result = File(conflict(upstream, edits))
            trouble = "this release has no such file. That does not mean the change is upstream"
        elif now and was and now.data != was.data:
            result = File(conflict(upstream, kit), now.mode)
            trouble = "the change deletes this file, and upstream has edited it"
        carried.files |= differing(self.tree, {landing: result})
        if trouble:
            unsettle(carried, landing, trouble)

    def check_results(self, carried: Carried) -> None:
        """A clean merge may still not compile."""
        unsettled = set(carried.unsettled)
        found = faults(
            self.tree, {p: file for p, file in carried.files.items() if p not in unsettled}
        )
        if found and not self.left_broken(carried.change):
            for path, problem in found.items():
                unsettle(carried, path, problem.message)

    def left_broken(self, change: Change) -> bool:
        """Whether on the old release, too, it left a file for a later diff to mend."""
        step = self.step(change)
        return bool(step and faults(step.base, step.changed))

    def _successors_in(self, package: str) -> Successors:
        if package not in self._successors:
            old = self.history.stock if self.history else None
            self._successors[package] = Successors(old, self.new.tree, package)
        return self._successors[package]


def unsettle(carried: Carried, path: str, reason: str) -> None:
    carried.unsettled.append(path)
    carried.notes.append(f"{path}: {reason}")
    carried.fits = False
