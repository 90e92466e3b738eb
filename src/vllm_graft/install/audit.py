"""`graft status --all`: holds the files that no kit manages against their RECORD."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from pathlib import Path

from vllm_graft.errors import refusal
from vllm_graft.install.packages import Package
from vllm_graft.install.snapshot import Snapshot
from vllm_graft.kit.ignored import is_litter


def untrue_files(snapshot: Snapshot) -> dict[str, str]:
    """Each file that is `edited`, `missing` or `unlisted`, in vLLM and the patched neighbours."""
    if snapshot.install.record is None:
        fault = f"the vLLM in {snapshot.install.site} has no RECORD to hold its files against"
        raise refusal(fault, "leave out --all, or install a wheel of vLLM")
    found = (fault for package in snapshot.packages for fault in _untrue_in(snapshot, package))
    return dict(sorted(found))


def _untrue_in(snapshot: Snapshot, package: Package) -> Iterator[tuple[str, str]]:
    record = package.stock_record
    # An installer rewrites scripts and metadata, and bytecode has no hash.
    listed = [path for path in record.paths() if path.partition("/")[0].isidentifier()]
    for path in listed:
        if not (expected := record.sha256_of(path)) or path.endswith(".pyc"):
            continue
        if path in snapshot.managed:
            # It was taken as stock, with whatever had been done to it before.
            original = snapshot.managed[path].stock
            found = original.sha256 if original else None
        else:
            found = _sha256(snapshot.install.site / path)
        if found != expected:
            yield path, "edited" if found else "missing"
    for top in {path.partition("/")[0] for path in listed if "/" in path}:
        others = snapshot.neighbours.sharing(top) if top != "vllm" else []
        records = [record, *(other.stock_record for other in others)]
        for path in snapshot.disk.paths(top):
            is_ours = path in snapshot.managed or path in snapshot.bookkeeping
            if not (is_ours or is_litter(path) or any(path in rows for rows in records)):
                yield path, "unlisted"


def _sha256(path: Path) -> str | None:
    """In pieces, since a wheel has files of several hundred megabytes."""
    if not path.is_file():
        return None
    digest = hashlib.sha256()
    with path.open("rb") as stream:
        while piece := stream.read(1 << 20):
            digest.update(piece)
    return digest.hexdigest()
