"""`graft rebase`: carries a kit to another release. The kit is written once, at the end."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path

from vllm_graft.authoring import kit_files, rebase_state
from vllm_graft.authoring.by_hand import leave_to_the_user
from vllm_graft.authoring.check import ALONE, carry, history_on, pinned_hashes
from vllm_graft.authoring.crossing import Crossing
from vllm_graft.authoring.history import History, extends, faults
from vllm_graft.authoring.index import is_nightly
from vllm_graft.authoring.merge import marker_line
from vllm_graft.authoring.rebase_state import FOLDER, STATE_FILE, RebaseState
from vllm_graft.authoring.rebased_kit import Crossed, rebased_kit, require_fit
from vllm_graft.authoring.render import Files
from vllm_graft.authoring.review import changed_between
from vllm_graft.authoring.stock import Release
from vllm_graft.authoring.verdicts import Carried
from vllm_graft.authoring.watch import Watch
from vllm_graft.errors import GraftError, Problem, refusal
from vllm_graft.install.neighbours import placed
from vllm_graft.install.operations import Warn
from vllm_graft.install.plan import beneath
from vllm_graft.install.targets import require_patchable
from vllm_graft.kit import Change, Kit, Override
from vllm_graft.kit.lock import read_pins
from vllm_graft.kit.stack import Stack
from vllm_graft.runtime.layout import KEPT_SUFFIX, kept_path
from vllm_graft.symbols import seam
from vllm_graft.symbols.changed import Changed
from vllm_graft.symbols.gaps import Gap
from vllm_graft.symbols.index import Index
from vllm_graft.symbols.syntax import collector_paused

_CONTINUE = "then run `graft rebase --continue`"
_OUTCOMES = {"keep": "kept", "merge": "merged", "drop": "dropped"}


@dataclass(frozen=True)
class Progress:
    """The changes that have crossed, and either the one that stopped or the files written.

    `earlier` counts those that an earlier run has reported. At the end, `changed` are the declared
    symbols to read, and `missing` those that a change lacks after all.
    """

    crossed: list[Crossed]
    earlier: int
    total: int
    stop: Carried | None
    written: list[str]
    changed: list[Changed] = field(default_factory=list)
    missing: list[Problem] = field(default_factory=list)


@collector_paused()
def rebase(
    kit: Kit,
    old: Release,
    new: Release,
    state: RebaseState,
    *,
    skip: bool,
    warn: Warn = print,
    below: Stack = ALONE,
) -> Progress:
    """Go on to the next stop or to the end. The caller is `editing` the kit."""
    kit = placed(kit, new.tree)
    changes, pins = kit.changes_for(old.name), read_pins(kit.root)
    _require_unchanged(changes, state)
    _require_room(kit, old.name, new.name)
    lower = _lower_effects(below, new)
    history = _history(kit, old, below, warn)
    if gaps := seam.runtime_gaps(Index(new.tree), new.name):
        raise GraftError(*seam.problems_of(gaps, seam.RUNTIME))

    crossing = Crossing(new, lambda: history, seam.index_of(new.tree, lower).tree)
    crossed: list[Crossed] = []
    hashes = pinned_hashes(pins, old.name, new)
    watch = Watch(crossing, changes, hashes, lower)
    earlier = max(len(state.seen) - 1, 0)
    for position, change in enumerate(changes):
        pin = hashes.get(change.target) if isinstance(change, Override) else None
        carried = carry(crossing, change, pin, always_merge=True)
        if history is None and carried.action == "stop" and not carried.files:
            leave_to_the_user(crossing, carried)
        if change.name == state.stop:
            state.resolutions[change.name] = None if skip else _settled(kit, state, watch, carried)
        # Stopping again at an earlier change would overwrite the edits for the present stop.
        elif change.name not in state.resolutions and position >= earlier and carried.effect:
            carried.set_gaps(watch.gaps(carried.effect))
        if change.name in state.resolutions:
            files = state.resolutions[change.name]
            outcome = "skipped" if files is None else "resolved" if files else "dropped"
            if files and carried.fits and files == carried.files:
                outcome = "kept"
        elif carried.action == "stop":
            state.seen = _fingerprints(changes[: len(crossed) + 1])
            _stop(kit.root, state, crossing, carried)
            return Progress(crossed, earlier, len(changes), carried, [])
        else:
            files, outcome = carried.files, _OUTCOMES[carried.action]
        step, before = crossing.step(change), crossing.timeline.as_it_is()
        old_paths = frozenset(step.changed if step else carried.files)
        depends = state.depends.get(change.name)
        crossed.append(Crossed(carried, outcome, before, files or {}, old_paths, depends))
        watch.accept(seam.Effect(change, crossing.tree, files or {}, depends))
        crossing.accept(change, files or {})

    writes = rebased_kit(kit, pins, crossed, old.name, new)
    kit_files.commit(
        kit.root,
        writes | {STATE_FILE: None},
        lambda after: require_fit(kit, after, old.name, new, below),
    )
    rebase_state.clear(kit.root)
    changed = changed_between(watch.effects, old, new, warn)
    missing = seam.all_missing(watch.effects, new.tree, new.name, warn, lower)
    return Progress(crossed, earlier, len(changes), None, list(writes), changed, missing)


def _lower_effects(below: Stack, new: Release) -> list[seam.Effect]:
    try:
        beneath(below, new.tree, new.name)
    except GraftError as error:
        hint = f"only the last kit is rebased: carry the kits before it to vLLM {new.name} first"
        raise GraftError(*(replace(problem, hint=hint) for problem in error.problems)) from None
    return list(seam.effects_of(below, new.tree, new.name))


def _history(kit: Kit, old: Release, below: Stack, warn: Warn) -> History | None:
    """None for a nightly build that is no longer to be had."""
    try:
        history = history_on(old, kit, below)
    except GraftError:
        if not is_nightly(old.name):
            raise
        warn(f"no index has vLLM {old.name}, so nothing is merged; --from can name its wheel")
        return None
    if history.problems:
        hint = f"make the kit fit vLLM {old.name}, or pass --from with the release that it fits"
        raise GraftError(*(replace(problem, hint=hint) for problem in history.problems))
    return history


def _settled(kit: Kit, state: RebaseState, watch: Watch, carried: Carried) -> Files:
    """The user's resolution, if it has every symbol that it needs."""
    change = carried.change
    files = _resolution(kit.root, watch.crossing, carried)
    depends = rebase_state.read_depends(kit.root)
    if depends is not None and tuple(depends) != change.header.depends:
        state.depends[change.name] = " ".join(depends)
    effect = seam.Effect(change, watch.crossing.tree, files, state.depends.get(change.name))
    if gaps := watch.gaps(effect):
        raise GraftError(*(Problem(str(gap), _way_on(gap), change.name) for gap in gaps))
    return files


def _way_on(gap: Gap) -> str:
    if gap.file.startswith("vllm_graft/"):
        return f"{seam.way_out(gap)}, {_CONTINUE}"
    what = f"{FOLDER}/{gap.file}" if gap.file else f"its Depends field in {FOLDER}/"
    return f"edit {what}, {_CONTINUE}"


def _stop(root: Path, state: RebaseState, crossing: Crossing, carried: Carried) -> None:
    # The last stop's resolution is saved before its files are replaced.
    state.stop = None
    state.save(root)
    files = dict(carried.files)
    if isinstance(carried.change, Override):
        extended = [p for p, file in files.items() if file and extends(carried.change, file)]
        files |= {kept_path(path): crossing.tree.read(path) for path in extended}
    rebase_state.lay_out(root, crossing.tree, files, carried.upstream_diff)
    is_diff = not isinstance(carried.change, Override)
    rebase_state.lay_out_depends(root, carried.change.header.depends if is_diff else ())
    state.stop = carried.change.name
    state.save(root)


def _resolution(root: Path, crossing: Crossing, carried: Carried) -> Files:
    """What the user has made of a stop, if it is fit to go into a kit."""
    change, tree = carried.change, crossing.tree
    files = rebase_state.read_back(root, tree, carried.files)
    troubles: dict[str, str] = {}
    for path in [path for path in files if path.endswith(KEPT_SUFFIX)]:
        file, stock = files.pop(path), tree.read(path.removesuffix(KEPT_SUFFIX) + ".py")
        if file and stock and file.data != stock.data:
            troubles[path] = "this copy of the stock file is only for reading"
    if isinstance(change, Override):
        files = {path: file for path, file in files.items() if file}
    for path, file in files.items():
        require_patchable(path)
        stock = tree.read(path)
        if file and (line := marker_line(file.data, stock.data if stock else b"")):
            troubles[path] = f"line {line} still has a conflict marker"
        elif (
            file
            and not stock
            and isinstance(change, Override)
            and _must_replace(carried, path, files)
        ):
            troubles[path] = f"vLLM {crossing.new.name} has no such file to override"
    if not troubles and not crossing.left_broken(change):
        troubles = {path: problem.message for path, problem in faults(tree, files).items()}
    if troubles:
        hint = f"edit that file, {_CONTINUE}"
        raise GraftError(*(Problem(t, hint, file=f"{FOLDER}/{p}") for p, t in troubles.items()))
    return files


def _must_replace(carried: Carried, path: str, files: Files) -> bool:
    """Whether an override at a path that the release lacks would be dead code, or not import."""
    change, file = carried.change, files[path]
    assert isinstance(change, Override) and file
    return path in carried.unsettled or extends(change, file)


def _fingerprints(changes: tuple[Change, ...]) -> list[list[str]]:
    return [[change.name, change.sha256] for change in changes]


def _require_unchanged(changes: tuple[Change, ...], state: RebaseState) -> None:
    """Resolutions are whole files, so they would undo an edit to a change beneath them."""
    now = _fingerprints(changes)
    for position, (name, sha256) in enumerate(state.seen):
        if now[position : position + 1] != [[name, sha256]]:
            fault = "it was edited, moved or removed after the rebase reached it"
            hint = f"put it back and make the edit in {FOLDER}/, {_CONTINUE}"
            raise refusal(fault, hint, change=name)


def _require_room(kit: Kit, old: str, new: str) -> None:
    for change in (*kit.overrides, *kit.diffs):
        if change.applies_to(new) and not change.applies_to(old):
            fault = f"the kit already has this change for vLLM {new}"
            hint = f"to start again, move the changes for {new} away; else run `graft check {new}`"
            raise refusal(fault, hint, change=change.name)
