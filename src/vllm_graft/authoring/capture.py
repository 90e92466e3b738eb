"""`graft capture`: turns the edits in an install into a diff in the kit."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from vllm_graft.authoring import kit_files
from vllm_graft.authoring.check import ALONE
from vllm_graft.authoring.drafts import diff_file_name, new_diff, remembering, with_diff
from vllm_graft.authoring.headers import preamble, with_fields
from vllm_graft.authoring.history import History
from vllm_graft.authoring.install_edits import EditedInstall
from vllm_graft.authoring.kit_files import Writes
from vllm_graft.authoring.merge import Side, merge
from vllm_graft.authoring.render import Files, differing, render_diff, same
from vllm_graft.errors import GraftError, Problem, UsageError, refusal
from vllm_graft.install import transaction
from vllm_graft.install.loader import HOOKED_FILE, lay_loader, without_hook
from vllm_graft.install.neighbours import placed
from vllm_graft.install.overrides import extends_stock
from vllm_graft.install.plan import Plan, beneath, plan_kit
from vllm_graft.install.steps import steps_to
from vllm_graft.install.tree import File, Overlay, sha256_of
from vllm_graft.kit import Change, Diff, Kit, Override
from vllm_graft.kit.header import override_header
from vllm_graft.kit.lock import read_pins
from vllm_graft.kit.stack import Stack
from vllm_graft.runtime.layout import RUNTIME_DIR, kept_path

_AS_NEW_DIFF = "keep the edits in a diff of their own: `graft capture NEW-NAME`"


@dataclass(frozen=True)
class Captured:
    """`states` gives each edited path as `edited`, `added` or `deleted`.

    `diff` is None if only overrides were edited. `written` are the kit's files that changed.
    """

    diff: Diff | None
    refreshed: bool
    states: dict[str, str]
    left_out: dict[str, str]
    written: list[str]
    digest: str


def capture(
    kit: Kit,
    install: EditedInstall,
    name: str,
    within: Sequence[str],
    description: str | None,
    *,
    dry_run: bool,
    below: Stack = ALONE,
) -> Captured:
    """Afterwards the install is stock + the kit. The caller holds the locks of both."""
    release, pins = install.install.release, read_pins(kit.root)
    changes = placed(kit, install).changes_for(release)
    _require_whole_stack(install, below)
    existing = _named(changes, name)
    file_name = None if existing else diff_file_name(name)
    install.adopted = install.edits(within)
    left_out = {p: why for p in install.adopted if (why := _why_left_out(install, p, within))}
    edited = [path for path in install.adopted if path not in left_out]
    if not edited:
        reasons = "".join(f"\n  {path}: {why}" for path, why in left_out.items())
        hint = f"edit files under {install.install.site / 'vllm'}, then run `graft capture {name}`"
        raise refusal(f"the install has no edits to capture{reasons}", hint)

    planned = _tree_of(install, plan_kit(kit, pins, install, release, below))
    for path in left_out:
        if not _started_from(install, planned, path):
            raise refusal("the kit changes this file too", "capture it as well", file=path)
    wanted = {path: _wanted(install, planned, path) for path in edited}

    edits = differing(planned, wanted)
    lower = _extended(below, install)
    _require_own_overrides(lower, changes, edits)
    draft, writes, sources = _with_edited_overrides(kit, changes, edits)
    sources = _past_lower_overrides(lower, sources)
    diff = existing
    if sources:
        history = History(changes, install, release, pins, beneath(below, install, release))
        if existing:
            diff = replace(existing, content=_refreshed(history, existing, sources))
            writes[f"{existing.name}~"] = existing.content
        else:
            folder = release if kit.releases else None
            diff = new_diff(kit, file_name or name, folder, render_diff(history.result, sources))
            if (kit.root / diff.name).exists():
                fault = f"this diff is not for vLLM {release}"
                raise refusal(fault, "choose another name", change=diff.name)
        if description:
            diff = replace(diff, content=with_fields(diff.content, {"Description": description}))
        draft, diff_writes = with_diff(draft, diff)
        writes |= diff_writes
    plan = _verified(draft, install, planned, wanted, existing, below)

    if not dry_run:
        kit_files.commit_draft(draft, writes | remembering(kit, release))
        _adopt(install, plan, left_out, name)
    states = {path: _state(install.read(path), planned.read(path), f) for path, f in wanted.items()}
    return Captured(diff, existing is not None, states, left_out, list(writes), plan.digest)


def _require_whole_stack(install: EditedInstall, below: Stack) -> None:
    """The install is about to be given these kits alone."""
    applied = install.state.changes if install.state and not install.reinstalled else []
    held = list(dict.fromkeys(change.kit for change in applied))
    if len(held) > len(below.layers) + 1:
        hint = "pass --kit for each, in that order, with the one to write to last"
        raise refusal(f"the install holds the kits {', '.join(held)}", hint)


def _past_lower_overrides(lower: dict[str, str], sources: Files) -> Files:
    """A diff to a module that another kit extends names the module, and lands on its kept file."""
    modules = {kept_path(path): path for path in lower}
    return {modules.get(path, path): file for path, file in sources.items()}


def _require_own_overrides(lower: dict[str, str], changes: Sequence[Change], edits: Files) -> None:
    own = {change.target for change in changes if isinstance(change, Override)}
    for path, kit in lower.items():
        if path in edits and path not in own:
            hint = f"make the edit in {kept_path(path)}, or in an override of your own"
            raise refusal(f"this is an override of the kit {kit}", hint, file=path)


def _extended(below: Stack, install: EditedInstall) -> dict[str, str]:
    """The modules that the kits below extend, each with the last of those kits."""
    return {
        change.target: layer.name
        for layer in below.layers
        for change in placed(layer.kit, install).changes_for(install.install.release)
        if isinstance(change, Override) and extends_stock(change)
    }


def _named(changes: Sequence[Change], name: str) -> Diff | None:
    def is_called(diff: Diff) -> bool:
        return name in (diff.name, PurePosixPath(diff.name).name, PurePosixPath(diff.name).stem)

    found = [change for change in changes if isinstance(change, Diff) and is_called(change)]
    if len(found) > 1:
        paths = " and ".join(diff.name for diff in found)
        raise UsageError(Problem(f"{name} could mean {paths}", "pass one of those paths"))
    return found[0] if found else None


def _why_left_out(install: EditedInstall, path: str, within: Sequence[str]) -> str | None:
    if within and not any(f"{path}/".startswith(f"{place}/") for place in within):
        return "not among the paths given"
    if path.startswith(f"{RUNTIME_DIR}/"):
        return "graft's own file"
    file = install.disk.read(path)
    return "binary, so it belongs in vendor_overrides/" if file and b"\0" in file.data else None


def _tree_of(install: EditedInstall, plan: Plan) -> Overlay:
    tree = Overlay(install)
    tree.changed = {path: _unhooked(path, file) for path, file in plan.files.items()}
    return tree


def _unhooked(path: str, file: File | None) -> File | None:
    return File(without_hook(file.data), file.mode) if file and path == HOOKED_FILE else file


def _started_from(install: EditedInstall, planned: Overlay, path: str) -> bool:
    """Whether the file held what the kit now makes of it, before someone edited it."""
    if path not in install.managed:
        return same(planned.read(path), install.read(path))
    hooked = Overlay(planned)
    lay_loader(hooked)
    return sha256_of(hooked.read(path)) == install.managed[path].applied


def _wanted(install: EditedInstall, planned: Overlay, path: str) -> File | None:
    """The edited file, with whatever the kit does to it that the install has not had yet."""
    found, ours = _unhooked(path, install.disk.read(path)), planned.read(path)
    if same(found, ours) or _started_from(install, planned, path):
        return found
    if path in install.managed:
        fault = "the kit's changes to this file are no longer those that the install holds"
        hint = "put the kit back as it was, or copy the file away and run `graft apply --force`"
        raise refusal(fault, hint, file=path)
    stock = install.read(path)
    if found and ours and stock:
        data, conflicts = merge(stock.data, Side("kit", ours.data), Side("edit", found.data))
        if not conflicts:
            return File(data, found.mode)
    fault = "the kit, which the install does not hold yet, changes the same lines"
    raise refusal(fault, "capture the edits into a new kit with --kit DIR", file=path)


def _with_edited_overrides(
    kit: Kit, changes: Sequence[Change], files: Files
) -> tuple[Kit, Writes, Files]:
    """No diff reaches an extending override, so an edit to one goes into the override itself.

    Also returns the other files, each under the path by which a diff names it.
    """
    writes: Writes = {}
    sources = dict(files)
    for override in changes:
        if not (isinstance(override, Override) and extends_stock(override)):
            continue
        if override.target in sources:
            file = sources.pop(override.target)
            if file is None:
                hint = f"put the file back; to drop it, delete {override.name} from the kit"
                raise refusal("this override was deleted", hint, file=override.target)
            writes[override.name] = file.data
            edited = (
                replace(o, content=file.data, header=override_header(file.data))
                if o.name == override.name
                else o
                for o in kit.overrides
            )
            kit = replace(kit, overrides=tuple(edited))
        if kept_path(override.target) in sources:
            sources[override.target] = sources.pop(kept_path(override.target))
    return kit, writes, sources


def _refreshed(history: History, diff: Diff, sources: Files) -> bytes:
    """The diff with the edits in it, less what later diffs add to the same files."""
    if diff.reverse:
        fault = "its series applies it in reverse, so it cannot be refreshed"
        raise refusal(fault, _AS_NEW_DIFF, change=diff.name)
    step = history.steps[diff.name]
    files = dict(step.changed)
    for path, file in sources.items():
        final, own = history.result.read(path), step.read(path)
        if not same(final, own):
            if not (file and final and own):
                raise _later_diff(diff, path)
            data, conflicts = merge(final.data, Side("diff", own.data), Side("edit", file.data))
            if conflicts:
                raise _later_diff(diff, path)
            file = File(data, file.mode)
        files[path] = file
    if not (files := differing(step.base, files)):
        hint = "delete it from the kit, then run `graft apply --force`"
        raise refusal("the edits undo all of this diff", hint, change=diff.name)
    return preamble(diff.content) + render_diff(step.base, files)


def _later_diff(diff: Diff, path: str | None) -> GraftError:
    fault = "a later diff of the kit builds on the lines that were edited"
    return refusal(fault, _AS_NEW_DIFF, change=diff.name, file=path)


def _verified(
    kit: Kit,
    install: EditedInstall,
    before: Overlay,
    wanted: Files,
    refreshed: Diff | None,
    below: Stack,
) -> Plan:
    """The new kit's plan. It must give the edited files, for it is about to replace them."""
    try:
        plan = plan_kit(kit, read_pins(kit.root), install, install.install.release, below)
    except GraftError as error:
        hint = "correct the edit in the install" + (f", or {_AS_NEW_DIFF}" if refreshed else "")
        raise GraftError(*(replace(problem, hint=hint) for problem in error.problems)) from None
    after = _tree_of(install, plan)
    for path in differing(after, before.changed | wanted):
        if refreshed:
            raise _later_diff(refreshed, path)
        raise refusal("no change in a kit can give this edit", "leave it out", file=path)
    return plan


def _adopt(install: EditedInstall, plan: Plan, left_out: Collection[str], name: str) -> None:
    steps = [step for step in steps_to(install, plan) if step.path not in left_out]
    try:
        transaction.commit(install.install.site, steps)
    except OSError as error:
        raise refusal(
            f"the kit has the edits, but the install cannot record that: {error.strerror}",
            f"make {install.install.site} writable, then run `graft capture {name}`",
        ) from None


def _state(stock: File | None, before: File | None, after: File | None) -> str:
    return "deleted" if after is None else "edited" if stock or before else "added"
