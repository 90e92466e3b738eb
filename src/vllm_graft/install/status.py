"""`graft status`: compares an install with a kit."""

from __future__ import annotations

from dataclasses import dataclass

from vllm_graft.install import transaction
from vllm_graft.install.locate import Install
from vllm_graft.install.operations import Warn, lock, take_snapshot
from vllm_graft.install.snapshot import Snapshot
from vllm_graft.install.state import AppliedChange
from vllm_graft.kit import Change, Kit, digest_of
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


@dataclass(frozen=True)
class FileStatus:
    """`state` is `ok`, `edited`, `missing` or `stock`. `module` is its name, if it imports."""

    path: str
    module: str | None
    state: str


@dataclass(frozen=True)
class Status:
    """`state` is `applied`, `stock`, `outdated`, `modified` or `interrupted`."""

    state: str
    digest: str | None
    kit_digest: str
    changes: list[ChangeStatus]
    files: list[FileStatus]


def status(install: Install, kit: Kit, warn: Warn) -> Status:
    kit_digest = digest_of(kit, install.release)
    wanted = kit.changes_for(install.release)
    with lock(install, warn, shared=True):
        if transaction.is_interrupted(install.site):
            return Status("interrupted", None, kit_digest, [], [])
        snapshot = take_snapshot(install)
        if snapshot.state is None or snapshot.reinstalled:
            if snapshot.managed:
                warn("vLLM was reinstalled over a kit, and some of that kit's files are left")
            return Status("stock", None, kit_digest, _compare(wanted, []), [])
        files = _files(snapshot)
    digest = snapshot.state.digest
    if any(file.state != "ok" for file in files):
        state = "modified"
    else:
        state = "applied" if digest == kit_digest else "outdated"
    return Status(state, digest, kit_digest, _compare(wanted, snapshot.state.changes), files)


def _compare(wanted: tuple[Change, ...], applied: list[AppliedChange]) -> list[ChangeStatus]:
    remaining = {change.name: change for change in applied}
    rows = []
    for change in wanted:
        found = remaining.pop(change.name, None)
        state = (
            "pending" if not found else "applied" if found.sha256 == change.sha256 else "changed"
        )
        files, notes = (found.files, found.notes) if found else ([], [])
        kind, summary = change.header.kind, change.header.summary
        rows.append(ChangeStatus(change.name, change.form, state, files, notes, kind, summary))
    return rows + [ChangeStatus(c.name, c.form, "removed", c.files, []) for c in remaining.values()]


def _files(snapshot: Snapshot) -> list[FileStatus]:
    return [
        FileStatus(path, module_name(path) if managed.applied else None, snapshot.condition(path))
        for path, managed in snapshot.managed.items()
        if not path.endswith(".pyc")
    ]
