"""`graft pin`: records in the kit's lock what each override replaces."""

from __future__ import annotations

from dataclasses import dataclass

from vllm_graft.errors import GraftError, Problem
from vllm_graft.install.durable import replace_file
from vllm_graft.install.locate import Install
from vllm_graft.install.neighbours import placed
from vllm_graft.install.operations import Warn, reading
from vllm_graft.install.overrides import new_file_notes, pins_by_path, replaced_file
from vllm_graft.install.plan import beneath
from vllm_graft.install.snapshot import Snapshot
from vllm_graft.install.tree import Overlay, Tree
from vllm_graft.kit import Kit, Override
from vllm_graft.kit.folders import PATCHES_DIR, is_kit
from vllm_graft.kit.lock import LOCK_FILE, Pins, format_pins, read_pins
from vllm_graft.kit.series import SERIES_FILE, series_line
from vllm_graft.kit.stack import Stack, as_stack
from vllm_graft.kit.text import encode


@dataclass(frozen=True)
class Pinned:
    """`state` is `added`, `updated`, `unchanged` or `removed`."""

    path: str
    sha256: str
    state: str


def pin(install: Install, kit: Kit | Stack, warn: Warn) -> list[Pinned]:
    """Pin the installed release's stock files, patched or not. Other releases keep their pins.

    Of a stack, the last kit is pinned. It may extend a file that an earlier one adds.
    """
    below, kit = as_stack(kit).below, as_stack(kit).top
    release = install.release
    old = read_pins(kit.root)
    before = {path: sha256 for (pinned, path), sha256 in old.items() if pinned == release}
    after: dict[str, str] = {}
    problems: list[Problem] = []
    with reading(install, warn) as stock:
        tree, by_path = Overlay(stock), pins_by_path(old)
        if below.layers:
            lower = beneath(below, stock, release).changed
            tree.changed = {path: file for path, file in lower.items() if not stock.read(path)}
        for override in (
            c for c in placed(kit, tree).changes_for(release) if isinstance(c, Override)
        ):
            own = by_path.get(override.target, {})
            try:
                if sha256 := _stock_hash(stock, tree, override, own, warn):
                    after[override.target] = sha256
            except GraftError as error:
                problems += error.within(change=override.name).problems
    if problems:
        raise GraftError(*problems)
    loose_diffs = [diff.name for diff in kit.diffs if not diff.name.startswith(f"{PATCHES_DIR}/")]
    if loose_diffs and not (kit.root / SERIES_FILE).exists():
        # Beside a later patches/, only a series tells a kit's diffs from downloads.
        replace_file(
            kit.root / SERIES_FILE,
            encode("".join(f"{series_line(name)}\n" for name in loose_diffs)),
        )
    if after != before or not is_kit(kit.root):
        others = {key: sha256 for key, sha256 in old.items() if key[0] != release}
        pins = others | {(release, path): sha256 for path, sha256 in after.items()}
        replace_file(kit.root / LOCK_FILE, format_pins(pins, kit.fitted))
    return [
        Pinned(path, sha256, _state(before.get(path), after.get(path)))
        for path, sha256 in sorted((before | after).items())
    ]


def _stock_hash(
    stock: Snapshot, tree: Tree, override: Override, pins: Pins, warn: Warn
) -> str | None:
    """That of the file which the override replaces, if it replaces one."""
    path = override.target
    replaced = replaced_file(tree, override, pins)
    if replaced is None:
        for note in new_file_notes(stock, override):
            warn(f"{override.name}: {note}")
        return None
    if not stock.differs_from_wheel(path):
        return replaced.sha256
    if replaced.data == override.content:
        warn(f"{path} was copied over by hand; the file that its wheel shipped is pinned")
        return stock.record_for(path).sha256_of(path)
    warn(f"{path} is not as its wheel shipped it; it is pinned as it is")
    return replaced.sha256


def _state(before: str | None, after: str | None) -> str:
    if before == after:
        return "unchanged"
    return "added" if before is None else "removed" if after is None else "updated"
