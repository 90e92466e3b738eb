"""Turns a plan into the ordered file operations that take an install there."""

from __future__ import annotations

from dataclasses import dataclass

from vllm_graft.install.bytecode import bytecode_on_disk, source_of
from vllm_graft.install.loader import HOOKED_FILE
from vllm_graft.install.plan import Plan
from vllm_graft.install.snapshot import Snapshot
from vllm_graft.install.state import ManagedFile, Original, State
from vllm_graft.install.tree import File, sha256_of
from vllm_graft.runtime.layout import JOURNAL_FILE, RUNTIME_DIR, STATE_FILE


@dataclass(frozen=True)
class Step:
    """Put `file` at `path` or, if it is None, delete what is there."""

    path: str
    file: File | None


def steps_to(snapshot: Snapshot, plan: Plan | None) -> list[Step]:
    """The steps to stock + `plan`, or to stock alone. Empty if the install is there already."""
    ours = _our_files(snapshot, plan) if plan else {}
    wanted: dict[str, File | None] = dict.fromkeys(snapshot.bookkeeping)
    wanted |= {path: snapshot.read(path) for path in snapshot.managed if path not in ours}
    wanted |= ours

    restored: dict[str | None, list[Step]] = {}
    for path, file in wanted.items():
        if file:
            restored.setdefault(source_of(path), []).append(Step(path, file))

    steps: list[Step] = []
    sources = (path for path in wanted if source_of(path) is None)
    for path in sorted(sources, key=lambda path: (_phase(path, reverting=plan is None), path)):
        file = wanted[path]
        stock_bytecode = restored.get(path, [])
        if not _is_in_place(file, snapshot.disk.read(path)) or stock_bytecode:
            stale = bytecode_on_disk(snapshot.install.site, path)
            steps += [*(Step(cached, None) for cached in stale), Step(path, file), *stock_bytecode]
    return _with_record(snapshot, steps, ours)


def _our_files(snapshot: Snapshot, plan: Plan) -> dict[str, File | None]:
    """The plan's files, the originals that they displace, and the state that ties them together."""
    files = dict(plan.files)
    # Bytecode that the installer recorded is part of the stock tree, and comes back with it.
    files |= dict.fromkeys(snapshot.stock_record.bytecode_of(plan.files))

    managed: dict[str, ManagedFile] = {}
    originals: dict[str, File | None] = {}
    for path, file in files.items():
        original = None
        if stock := snapshot.read(path):
            original = Original.of(stock)
            originals[original.saved_at] = File(stock.data)
        managed[path] = ManagedFile(original, sha256_of(file))
    displaced = snapshot.stock_record.rows_of(files)
    state = State(
        plan.release, plan.digest, plan.changes, managed, displaced, plan.sources, plan.kits
    )
    return files | originals | {STATE_FILE: File(bytes(state))}


def _phase(path: str, *, reverting: bool) -> int:
    """The start-up check is the first thing in place, and the last to go."""
    phase = 0 if path.startswith(f"{RUNTIME_DIR}/") else 1 if path == HOOKED_FILE else 2
    return -phase if reverting else phase


def _is_in_place(file: File | None, found: File | None) -> bool:
    return file.same_as(found) if file else found is None


def _with_record(snapshot: Snapshot, steps: list[Step], ours: dict[str, File | None]) -> list[Step]:
    """Put the steps between two writes of RECORD.

    The first lists the journal and all that may be added, so that uninstalling vLLM after a crash
    leaves neither. The second is the true one.
    """
    path = snapshot.install.record
    current = snapshot.disk.read(path) if path else None
    if path is None or current is None:
        return steps
    contents = {name: file.data if file else None for name, file in ours.items()}
    final = snapshot.stock_record.with_files(contents)
    if not steps and final == current.data:
        return []
    pending = snapshot.record.with_unhashed([JOURNAL_FILE, *(s.path for s in steps if s.file)])
    return [Step(path, File(pending, current.mode)), *steps, Step(path, File(final, current.mode))]
