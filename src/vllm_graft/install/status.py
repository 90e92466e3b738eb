"""`graft status`: compares an install with a kit."""

from __future__ import annotations

from dataclasses import dataclass, field

from vllm_graft.install import transaction
from vllm_graft.install.audit import untrue_files
from vllm_graft.install.locate import Install
from vllm_graft.install.neighbours import placed
from vllm_graft.install.operations import Warn, lock, take_snapshot
from vllm_graft.install.snapshot import Snapshot
from vllm_graft.install.state import State
from vllm_graft.install.tree import sha256_of
from vllm_graft.kit import Change, Kit, digest_of
from vllm_graft.kit.left_out import LeftOut, left_out
from vllm_graft.kit.stack import Layer, Stack, as_stack, counterparts
from vllm_graft.runtime.layout import module_name


@dataclass(frozen=True)
class ChangeStatus:
    """`state` is `applied`, `pending`, `changed` in the kit since, or `removed` from it."""

    name: str
    form: str
    state: str
    files: list[str]
    notes: list[str]
    kind: str = ""
    summary: str = ""
    kit: str = ""


@dataclass(frozen=True)
class FileStatus:
    """`state` is `ok`, `edited`, `missing`, `stock` or `unlisted`. `module` is what imports it."""

    path: str
    module: str | None
    state: str


@dataclass(frozen=True)
class Status:
    """`state` is `applied`, `stock`, `outdated`, `modified` or `interrupted`.

    It is `altered` if the kit is in place, and a file that it does not manage contradicts RECORD.
    `applied_kits` are the names of the kits that the install holds.
    """

    state: str
    digest: str | None
    kit_digest: str
    changes: list[ChangeStatus]
    files: list[FileStatus]
    applied_kits: list[str] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)


def status(install: Install, kit: Kit | Stack, warn: Warn, *, every_file: bool = False) -> Status:
    """With `every_file`, those that no kit manages are held against RECORD too."""
    stack = as_stack(kit)
    kit_digest = digest_of(stack, install.release)
    with lock(install, warn, shared=True):
        if transaction.is_interrupted(install.site):
            return Status("interrupted", None, kit_digest, [], [])
        snapshot = take_snapshot(install)
        stack = Stack(tuple(Layer(one.name, placed(one.kit, snapshot)) for one in stack.layers))
        wanted, unused = stack.changes_for(install.release), left_out(stack, install.release)
        applied = None if snapshot.reinstalled else snapshot.state
        changes = _compare(stack, wanted, applied)
        untrue = untrue_files(snapshot) if every_file else {}
        others = [FileStatus(path, None, fault) for path, fault in untrue.items()]
        if applied is None:
            if names := " and ".join(p.name for p in snapshot.packages if p.managed):
                warn(f"vLLM was reinstalled over a kit, and that kit's files are left in {names}")
            return Status("stock", None, kit_digest, changes, others, [], unused)
        files = _files(snapshot)
    if any(file.state != "ok" for file in files):
        state = "modified"
    else:
        state = "applied" if applied.digest == kit_digest else "outdated"
    if state == "applied" and others:
        state = "altered"
    files += others
    return Status(state, applied.digest, kit_digest, changes, files, list(applied.kits), unused)


def _compare(
    stack: Stack, wanted: list[tuple[Layer, Change]], applied: State | None
) -> list[ChangeStatus]:
    kits = counterparts(applied.kits if applied else (), stack.names)
    remaining = {(kits.get(c.kit, c.kit), c.name): c for c in (applied.changes if applied else ())}
    rows = []
    for layer, change in wanted:
        found = remaining.pop((layer.name, change.name), None)
        state = (
            "pending" if not found else "applied" if found.sha256 == change.sha256 else "changed"
        )
        files, notes = (found.files, found.notes) if found else ([], [])
        about = (change.header.kind, change.header.summary, layer.name)
        rows.append(ChangeStatus(change.name, change.form, state, files, notes, *about))
    gone = remaining.values()
    return rows + [ChangeStatus(c.name, c.form, "removed", c.files, [], kit=c.kit) for c in gone]


def _files(snapshot: Snapshot) -> list[FileStatus]:
    found = {p: (m.applied, snapshot.condition(p)) for p, m in snapshot.managed.items()}
    for path, applied in snapshot.unmanaged_neighbours().items():
        now = sha256_of(snapshot.disk.read(path))
        found[path] = applied, "ok" if now == applied else "stock" if now else "missing"
    return [
        FileStatus(path, module_name(path) if applied else None, state)
        for path, (applied, state) in found.items()
        if not path.endswith(".pyc")
    ]
