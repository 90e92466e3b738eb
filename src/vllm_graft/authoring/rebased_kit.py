"""Lays a rebase's results out as files of the kit, so that every release it had still works."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from vllm_graft.authoring.drafts import prefix_of, release_prefix, series_with
from vllm_graft.authoring.headers import preamble, with_fields, without_comment_field
from vllm_graft.authoring.kit_files import Writes, misread
from vllm_graft.authoring.render import Files, render_diff
from vllm_graft.authoring.stock import Release
from vllm_graft.authoring.verdicts import Carried, Verdict
from vllm_graft.install.plan import plan_kit
from vllm_graft.install.tree import Tree
from vllm_graft.kit import Diff, Kit, Override
from vllm_graft.kit.lock import LOCK_FILE, Pins, format_pins, read_pins
from vllm_graft.kit.ranges import named_releases
from vllm_graft.kit.reader import OVERRIDES_DIR
from vllm_graft.kit.releases import release_order


@dataclass(frozen=True)
class Crossed:
    """`files` is a change's settled effect on `before`, the new release with the earlier ones.

    `outcome` is `kept`, `merged`, `resolved`, `dropped` or `skipped`.
    """

    carried: Carried
    outcome: str
    before: Tree
    files: Files


def rebased_kit(kit: Kit, pins: Pins, crossed: Sequence[Crossed], old: str, new: Release) -> Writes:
    """The files to write."""
    named = {
        r for change in (*kit.overrides, *kit.diffs) for r in named_releases(change.header.releases)
    }
    known = kit.releases or {old, *named, *(release for release, _ in pins)}
    others = sorted(known - {new.name}, key=release_order)

    diffs, narrowed = _diffs(kit, crossed, others, new.name)
    overrides, moved = _overrides(kit, crossed, others, new.name)
    writes: Writes = {}
    if kit.releases or diffs or narrowed or overrides or moved:
        # With one release folder, a kit refuses every release that has none.
        writes |= _placeholders(kit, others)
    if diffs:
        prefix = release_prefix(new.name)
        writes |= series_with(kit, prefix, [name.removeprefix(prefix) for name in diffs])
    writes |= moved | overrides | narrowed | diffs
    if (kit.releases or writes) and not (diffs or overrides):
        writes |= _placeholders(kit, [new.name])

    replaced = [p for c in crossed if isinstance(c.carried.change, Override) for p in c.files]
    new_pins = {key: sha256 for key, sha256 in pins.items() if key[0] != new.name}
    new_pins |= {(new.name, p): stock.sha256 for p in replaced if (stock := new.tree.read(p))}
    if new_pins != pins:
        writes[LOCK_FILE] = format_pins(new_pins, kit.fitted)
    return writes


def _diffs(
    kit: Kit, crossed: Sequence[Crossed], others: list[str], new: str
) -> tuple[Writes, Writes]:
    """The new release's own diffs, and the shared ones that it must no longer get."""
    own: Writes = {}
    narrowed: Writes = {}
    touched_by_own: set[str] = set()
    for item in crossed:
        diff = item.carried.change
        if not isinstance(diff, Diff):
            continue
        if diff.applies_to(new):
            # Shared diffs apply first, so one that builds on a release's own cannot stay shared.
            if item.outcome == "kept" and not touched_by_own & item.files.keys():
                continue
            releases = ", ".join(filter(diff.applies_to, others))
            narrowed[diff.name] = with_fields(diff.content, {"Releases": releases})
        if item.files:
            touched_by_own |= item.files.keys()
            name = release_prefix(new) + diff.name.removeprefix(prefix_of(diff))
            while name in own or (kit.root / name).exists():
                name = str(Path(name).with_stem(f"{Path(name).stem}-2"))
            own[name] = _rewritten(diff, item)
    return own, narrowed


def _rewritten(diff: Diff, item: Crossed) -> bytes:
    content = (
        with_fields(diff.content, {"Releases": None}) if diff.header.releases else diff.content
    )
    if item.outcome == "kept" and item.carried.verdict is Verdict.APPLIES and not diff.reverse:
        return content
    return preamble(content) + render_diff(item.before, item.files)


def _overrides(
    kit: Kit, crossed: Sequence[Crossed], others: list[str], new: str
) -> tuple[Writes, Writes]:
    """The new release's own overrides, and the moves of shared ones that it must no longer get."""
    own: Writes = {}
    covered: set[str] = set()
    for item in crossed:
        override = item.carried.change
        if not isinstance(override, Override):
            continue
        for path, file in item.files.items():
            assert file is not None
            covered.add(path)
            is_same = (path, file.data) == (override.target, override.content)
            if not (is_same and override.applies_to(new)):
                content = (
                    without_comment_field(file.data, "Releases")
                    if override.header.releases
                    else file.data
                )
                own[f"{OVERRIDES_DIR}/{new}/{path}"] = content

    moved: Writes = {}
    for override in kit.overrides:
        if override.applies_to(new) and override.target not in covered:
            users = [release for release in others if override in kit.changes_for(release)]
            moved |= {f"{OVERRIDES_DIR}/{r}/{override.target}": override.content for r in users}
            # One that no release uses stays as a backup, which kits ignore.
            moved |= {} if users else {f"{override.name}.orig": override.content}
            moved[override.name] = None
    return own, moved


def _placeholders(kit: Kit, releases: Collection[str]) -> Writes:
    return {f"{release_prefix(r)}.gitkeep": b"" for r in releases if r not in kit.releases}


def require_fit(before: Kit, after: Kit, old: str, new: Release) -> None:
    """Plan the written kit exactly as `apply` will, and see that the old release lost nothing."""

    def places(kit: Kit) -> set[str]:
        return {c.target if isinstance(c, Override) else c.name for c in kit.changes_for(old)}

    if places(before) != places(after):
        raise misread()
    plan_kit(after, read_pins(after.root), new.tree, new.name)
