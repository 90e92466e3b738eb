"""Lays a rebase's results out as files of the kit, so that every release it had still works."""

from __future__ import annotations

from collections.abc import Sequence

from vllm_graft.authoring.check import ALONE
from vllm_graft.authoring.drafts import release_prefix
from vllm_graft.authoring.kit_files import Writes, misread
from vllm_graft.authoring.relaid import Crossed, Relaid
from vllm_graft.authoring.stock import Release
from vllm_graft.install.neighbours import placed
from vllm_graft.install.plan import plan_kit
from vllm_graft.kit import Diff, Kit, Override
from vllm_graft.kit.lock import LOCK_FILE, Pins, format_pins, read_pins
from vllm_graft.kit.ranges import named_releases
from vllm_graft.kit.reader import OVERRIDES_DIR
from vllm_graft.kit.releases import precedence
from vllm_graft.kit.stack import Stack

__all__ = ["Crossed", "rebased_kit", "require_fit"]


def rebased_kit(kit: Kit, pins: Pins, crossed: Sequence[Crossed], old: str, new: Release) -> Writes:
    """The files to write."""
    changes = (*kit.overrides, *kit.diffs)
    named = {release for change in changes for release in named_releases(change.header.releases)}
    known = kit.releases or {old, *named, *kit.fitted, *(release for release, _ in pins)}
    relaid = Relaid(kit, old, new.name, sorted(known - {new.name}, key=precedence))
    overrides = [item for item in crossed if isinstance(item.carried.change, Override)]
    relaid.add_overrides(crossed)
    for item in crossed:
        if isinstance(item.carried.change, Diff):
            relaid.add_diff(item.carried.change, item)
    writes = relaid.writes()

    # A kit refuses the releases that it was not fitted to only while it has a release folder.
    folders = tuple(
        f for r in (*known, new.name) for f in (release_prefix(r), f"{OVERRIDES_DIR}/{r}/")
    )
    files = {change.name: change.content for change in changes} | writes
    has_folder = any(n.startswith(folders) for n, content in files.items() if content is not None)
    is_closed = has_folder or bool(kit.releases) or relaid.has_narrowed
    if is_closed and not has_folder:
        writes[f"{release_prefix(old)}.gitkeep"] = b""
    fitted = kit.fitted | {old, new.name} | (known if is_closed else set())

    replaced = [path for item in overrides for path in item.files]
    new_pins = {key: sha256 for key, sha256 in pins.items() if key[0] != new.name}
    new_pins |= {(new.name, p): stock.sha256 for p in replaced if (stock := new.tree.read(p))}
    if (new_pins, fitted) != (pins, kit.fitted):
        writes[LOCK_FILE] = format_pins(new_pins, fitted)
    return writes


def require_fit(before: Kit, after: Kit, old: str, new: Release, below: Stack = ALONE) -> None:
    """Plan the written kit exactly as `apply` will, and see that no other release lost a change."""

    def places(kit: Kit, release: str) -> list[str]:
        return sorted(c.target if isinstance(c, Override) else "" for c in kit.changes_for(release))

    for release in {old, *before.releases} - {new.name}:
        if places(before, release) != places(placed(after, new.tree), release):
            raise misread()
    plan_kit(after, read_pins(after.root), new.tree, new.name, below)
