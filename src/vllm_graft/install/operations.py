"""`graft apply` and `graft revert`: lock, recover, plan, commit."""

from __future__ import annotations

import errno
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from vllm_graft.errors import GraftError, Problem, refusal
from vllm_graft.install import transaction
from vllm_graft.install.loader import require_unhooked
from vllm_graft.install.locate import Install
from vllm_graft.install.plan import Plan, plan_stack
from vllm_graft.install.snapshot import Snapshot
from vllm_graft.install.state import AppliedChange
from vllm_graft.install.steps import Step, steps_to
from vllm_graft.kit import Kit
from vllm_graft.kit.stack import Stack, as_stack, counterparts
from vllm_graft.kit.unused import require_no_strays

Warn = Callable[[str], None]


@dataclass(frozen=True)
class Outcome:
    """`plan` is None for a revert. `removed` are the changes that left the install.

    `earlier_kits` are the names of the kits that it held before.
    """

    plan: Plan | None
    removed: list[AppliedChange]
    changed: bool
    earlier_kits: Sequence[str] = ()


def apply(
    install: Install, kit: Kit | Stack, warn: Warn, *, dry_run: bool = False, force: bool = False
) -> Outcome:
    """Bring the install to exactly stock + `kit`, or change nothing."""
    stack = as_stack(kit)
    for layer in stack.layers:
        with stack.blaming(layer.name):
            require_no_strays(layer.kit)
    opened = reading(install, warn) if dry_run else _writing(install, warn, force=force)
    with opened as snapshot:
        snapshot.require_restorable()
        if not force:
            _require_no_edits(snapshot, "apply")
        plan = plan_stack(stack, snapshot, install.release)
        touched = {*plan.files, *(path for change in plan.changes for path in change.files)}
        for path in filter(snapshot.differs_from_wheel, sorted(touched)):
            warn(f"{path} is not as its wheel shipped it; it is taken as stock")
        steps = steps_to(snapshot, plan)
        if not dry_run:
            _commit(install, steps, "apply")
        kits = counterparts(_kits_in(snapshot), plan.kits)
        kept = {(change.kit, change.name) for change in plan.changes}
        removed = [c for c in _changes_in(snapshot) if (kits.get(c.kit), c.name) not in kept]
        return Outcome(plan, removed, bool(steps), _kits_in(snapshot))


def revert(install: Install, warn: Warn, *, force: bool = False) -> Outcome:
    """Restore the stock tree. Needs no kit."""
    with _writing(install, warn, force=force) as snapshot:
        snapshot.require_restorable()
        if not force:
            _require_no_edits(snapshot, "revert")
        steps = steps_to(snapshot, None)
        _commit(install, steps, "revert")
        return Outcome(None, _changes_in(snapshot), bool(steps), _kits_in(snapshot))


@contextmanager
def reading(install: Install, warn: Warn) -> Iterator[Snapshot]:
    """A whole tree that stays as it is, for a command that does not write to it."""
    with lock(install, warn, shared=True):
        if transaction.is_interrupted(install.site):
            hint = "run `graft apply` or `graft revert`, which recover first"
            raise refusal("an earlier run of graft was interrupted", hint)
        yield take_snapshot(install)


@contextmanager
def lock(install: Install, warn: Warn, *, shared: bool) -> Iterator[None]:
    def on_wait() -> None:
        warn(f"waiting for another run of graft on {install.site}")

    with transaction.locked(install.site, shared=shared, on_wait=on_wait):
        yield


def take_snapshot(install: Install) -> Snapshot:
    snapshot = Snapshot(install)
    if snapshot.state is None:
        require_unhooked(snapshot)
    return snapshot


@contextmanager
def _writing(install: Install, warn: Warn, *, force: bool) -> Iterator[Snapshot]:
    with lock(install, warn, shared=False):
        if transaction.is_interrupted(install.site):
            warn("recovering from an interrupted run")
        transaction.recover(install.site, force=force)
        yield take_snapshot(install)


def _changes_in(snapshot: Snapshot) -> list[AppliedChange]:
    return snapshot.state.changes if snapshot.state and not snapshot.reinstalled else []


def _kits_in(snapshot: Snapshot) -> Sequence[str]:
    return snapshot.state.kits if snapshot.state else ()


def _require_no_edits(snapshot: Snapshot, command: str) -> None:
    hint = f"keep the edit with `graft capture NAME`, or discard it with `graft {command} --force`"
    owners = {path: change.name for change in _changes_in(snapshot) for path in change.files}
    if edited := snapshot.edited():
        fault = "edited since the kit was applied"
        raise GraftError(*(Problem(fault, hint, owners.get(path), path) for path in edited))


def _commit(install: Install, steps: list[Step], command: str) -> None:
    try:
        transaction.commit(install.site, steps)
    except OSError as error:
        out_of_space = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "free some space" if out_of_space else "check that this user may write there"
        place = error.filename2 or error.filename or install.site
        raise refusal(
            f"cannot write {place}: {error.strerror}", f"{remedy}, then run `graft {command}`"
        ) from None
