"""`graft pin`: records in the kit's lock what each override replaces."""

from __future__ import annotations

import shutil
from dataclasses import dataclass
from pathlib import Path

from vllm_graft.errors import GraftError
from vllm_graft.install.locate import Install
from vllm_graft.install.operations import Warn, reading
from vllm_graft.install.overrides import replaced_file
from vllm_graft.kit import Kit, Override
from vllm_graft.kit.lock import LOCK_FILE, format_pins, read_pins


@dataclass(frozen=True)
class Pinned:
    """`state` is `added`, `updated`, `unchanged` or `removed`."""

    path: str
    sha256: str
    state: str


def pin(install: Install, kit: Kit, warn: Warn) -> list[Pinned]:
    """Pin the installed release's stock files, patched or not. Other releases keep their pins."""
    release = install.release
    old = read_pins(kit.root)
    before = {path: sha256 for (pinned, path), sha256 in old.items() if pinned == release}
    after: dict[str, str] = {}
    with reading(install, warn) as stock:
        for override in (c for c in kit.changes_for(release) if isinstance(c, Override)):
            try:
                replaced = replaced_file(stock, override, old)
            except GraftError as error:
                raise error.within(change=override.name) from None
            if replaced:
                after[override.target] = replaced.sha256
            if stock.differs_from_wheel(override.target):
                warn(f"{override.target} is not as vLLM's wheel shipped it; it is pinned as it is")
    if after != before:
        others = {key: sha256 for key, sha256 in old.items() if key[0] != release}
        pins = others | {(release, path): sha256 for path, sha256 in after.items()}
        _replace(kit.root / LOCK_FILE, format_pins(pins))
    return [
        Pinned(path, sha256, _state(before.get(path), after.get(path)))
        for path, sha256 in sorted((before | after).items())
    ]


def _state(before: str | None, after: str | None) -> str:
    if before == after:
        return "unchanged"
    return "added" if before is None else "removed" if after is None else "updated"


def _replace(path: Path, data: bytes) -> None:
    draft = path.with_name(f".{path.name}.new")
    try:
        draft.write_bytes(data)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
