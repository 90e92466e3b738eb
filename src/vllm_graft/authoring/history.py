"""What each change of a kit does to the release that it was written for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from vllm_graft.authoring.timeline import Timeline
from vllm_graft.errors import GraftError, Problem
from vllm_graft.install.checks import check_result
from vllm_graft.install.diffs import lay_diff
from vllm_graft.install.overrides import extends_stock, lay_override, pins_by_path
from vllm_graft.install.tree import File, Overlay, Tree
from vllm_graft.kit import Change, Diff, Override
from vllm_graft.kit.lock import Pins


class History:
    """`steps` holds, by name, each change that fits, laid over all that come before it.

    An extending override leaves its module's stock source in place here, since that is what a
    diff to the module edits. `start` is what other kits beneath this one make of `stock`.
    """

    def __init__(
        self,
        changes: Sequence[Change],
        stock: Tree,
        release: str,
        pins: Pins,
        start: Tree | None = None,
    ) -> None:
        self.stock = stock
        self.steps: dict[str, Overlay] = {}
        self.problems: list[Problem] = []
        timeline, by_path = Timeline(start or stock), pins_by_path(pins)
        self.result = timeline.now
        for change in changes:
            step = Overlay(timeline.now)
            try:
                if isinstance(change, Diff):
                    lay_diff(step, change, ())
                elif isinstance(change, Override):
                    _lay_override(step, change, release, by_path.get(change.target, {}))
            except GraftError as error:
                self.problems += error.within(change=change.name).problems
                continue
            self.steps[change.name] = laid(timeline.as_it_is(), step.changed)
            timeline.advance(step.changed)


def laid(tree: Tree, files: Mapping[str, File | None]) -> Overlay:
    """The tree with these files too."""
    result = Overlay(tree)
    result.changed = dict(files)
    return result


def faults(tree: Tree, files: Mapping[str, File | None]) -> dict[str, Problem]:
    """Which of these files Python could not use, once laid over `tree`."""
    result, found = laid(tree, files), {}
    for path in files:
        try:
            check_result(result, path)
        except GraftError as error:
            found[path] = error.problems[0]
    return found


def extends(override: Override, file: File) -> bool:
    """Whether this version of an override runs the stock module."""
    return extends_stock(Override(override.name, None, override.header, file.data, override.target))


def _lay_override(step: Overlay, override: Override, release: str, pins: Pins) -> None:
    # One that was never pinned is taken to replace this release's file.
    if stock := step.stock.read(override.target) or step.read(override.target):
        pins = {(release, override.target): stock.sha256} | pins
    lay_override(step, override, release, pins)
    if extends_stock(override):
        step.changed.clear()
