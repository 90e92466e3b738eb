"""Turns a plan into the ordered file operations that take an install there."""

from __future__ import annotations

from dataclasses import dataclass, replace

from vllm_graft.install.bytecode import Caches, source_of
from vllm_graft.install.loader import HOOKED_FILE
from vllm_graft.install.packages import Package
from vllm_graft.install.plan import Plan
from vllm_graft.install.snapshot import Snapshot
from vllm_graft.install.state import ManagedFile, Neighbour, Original, State
from vllm_graft.install.tree import File, sha256_of
from vllm_graft.runtime.layout import JOURNAL_FILE

Files = dict[str, File | None]


@dataclass(frozen=True)
class Step:
    """Put `file` at `path` or, if it is None, delete what is there.

    `record` is the RECORD of the neighbour that the path belongs to, and None within vLLM.
    """

    path: str
    file: File | None
    record: str | None = None


def steps_to(snapshot: Snapshot, plan: Plan | None) -> list[Step]:
    """The steps to stock + `plan`, or to stock alone. Empty if the install is there already.

    The neighbours' steps lie between vLLM's, so the start-up check is in place for all of them.
    """
    shares: dict[Package, Files] = {package: {} for package in snapshot.packages}
    for path, file in plan.files.items() if plan else ():
        shares.setdefault(snapshot.owner_of(path), {})[path] = file
    own = shares.pop(snapshot.vllm)

    theirs: list[Step] = []
    neighbours: list[Neighbour] = []
    for package, files in sorted(shares.items(), key=lambda share: share[0].home):
        ours: Files = {}
        if plan and files:
            state = State(package.version, plan.digest, [], {}, [], {})
            ours = _with_bookkeeping(snapshot, package, files, state)
            hashes = {path: sha256_of(file) for path, file in files.items()}
            neighbours.append(Neighbour(package.name, package.version, hashes))
        steps = _with_record(snapshot, package, _file_steps(snapshot, package, ours), ours)
        if not package.state:
            # Ahead even of RECORD: should the journal be lost, this is how a neighbour is found.
            steps.sort(key=lambda step: step.path != package.state_file)
        theirs += (replace(step, record=package.record_path) for step in steps)

    ours = {}
    if plan:
        state = State(plan.release, plan.digest, plan.changes, {}, [], plan.sources, plan.kits)
        ours = _with_bookkeeping(
            snapshot, snapshot.vllm, own, replace(state, neighbours=neighbours)
        )
    steps = _file_steps(snapshot, snapshot.vllm, ours)
    return _with_record(snapshot, snapshot.vllm, steps + theirs if plan else theirs + steps, ours)


def _with_bookkeeping(snapshot: Snapshot, package: Package, files: Files, state: State) -> Files:
    """A package's files, the originals that they displace, and the state that ties them."""
    # Bytecode that the installer recorded is part of the stock tree, and comes back with it.
    files = files | dict.fromkeys(package.stock_record.bytecode_of(files))

    managed: dict[str, ManagedFile] = {}
    originals: Files = {}
    for path, file in files.items():
        original = None
        if stock := snapshot.read(path):
            original = Original.of(stock)
            originals[package.saved_at(original)] = File(stock.data)
        managed[path] = ManagedFile(original, sha256_of(file))
    state = replace(state, files=managed, displaced_rows=package.stock_record.rows_of(files))
    return files | originals | {package.state_file: File(bytes(state))}


def _file_steps(snapshot: Snapshot, package: Package, ours: Files) -> list[Step]:
    wanted: Files = dict.fromkeys(package.bookkeeping)
    wanted |= {path: snapshot.read(path) for path in package.managed if path not in ours}
    wanted |= ours

    restored: dict[str | None, list[Step]] = {}
    for path, file in wanted.items():
        if file:
            restored.setdefault(source_of(path), []).append(Step(path, file))

    def order(path: str) -> tuple[int, str]:
        """The state and the start-up check are the first things in place, and the last to go."""
        phase = 0 if path.startswith(f"{package.home}/") else 1 if path == HOOKED_FILE else 2
        return phase if ours else -phase, path

    steps: list[Step] = []
    caches = Caches(snapshot.install.site)
    for path in sorted((path for path in wanted if source_of(path) is None), key=order):
        file = wanted[path]
        stock_bytecode = restored.get(path, [])
        if not _is_in_place(file, snapshot.disk.read(path)) or stock_bytecode:
            stale = [Step(cached, None) for cached in caches.of(path)]
            steps += [*stale, Step(path, file), *stock_bytecode]
    return steps


def _is_in_place(file: File | None, found: File | None) -> bool:
    return file.same_as(found) if file else found is None


def _with_record(
    snapshot: Snapshot, package: Package, steps: list[Step], ours: Files
) -> list[Step]:
    """Put the steps between two writes of the package's RECORD.

    The first lists the journal and all that may be added, so that uninstalling the package after a
    crash leaves neither. The second is the true one.
    """
    path = package.record_path
    current = snapshot.disk.read(path) if path else None
    if path is None or current is None:
        return steps
    contents = {name: file.data if file else None for name, file in ours.items()}
    final = package.stock_record.with_files(contents)
    if not steps and final == current.data:
        return []
    journal = [JOURNAL_FILE] if package is snapshot.vllm else []
    added = (step.path for step in steps if step.file and not step.record)
    pending = package.record.with_unhashed([*journal, *added])
    return [Step(path, File(pending, current.mode)), *steps, Step(path, File(final, current.mode))]
