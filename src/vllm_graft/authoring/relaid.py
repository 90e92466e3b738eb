"""A kit's files as a rebase rearranges them, so that each change is stored once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from vllm_graft.authoring.drafts import prefix_of, release_prefix, series_with, series_without
from vllm_graft.authoring.headers import preamble, with_comment_field, with_fields
from vllm_graft.authoring.kit_files import Writes
from vllm_graft.authoring.render import Files, render_diff
from vllm_graft.authoring.verdicts import Carried, Verdict
from vllm_graft.install.tree import Tree
from vllm_graft.kit import Change, Diff, Kit, Override
from vllm_graft.kit.ranges import narrowed, widened
from vllm_graft.kit.reader import OVERRIDES_DIR, PATCHES_DIR

_SHARED = f"{PATCHES_DIR}/"


@dataclass(frozen=True)
class Crossed:
    """`files` is a change's settled effect on `before`, the new release with the earlier ones.

    `outcome` is `kept`, `merged`, `resolved`, `dropped` or `skipped`. `old_paths` are the files
    that it changes on the old release. `depends` is a diff's Depends field, if the user changed it.
    """

    carried: Carried
    outcome: str
    before: Tree
    files: Files
    old_paths: frozenset[str] = frozenset()
    depends: str | None = None


@dataclass
class Relaid:
    """`others` are the kit's releases but `new`. `has_narrowed` says that `new` lost a change."""

    kit: Kit
    old: str
    new: str
    others: list[str]
    files: Writes = field(default_factory=dict)
    has_narrowed: bool = False
    _listed: dict[str, list[str]] = field(default_factory=dict)
    _unlisted: list[str] = field(default_factory=list)
    _left_in_folders: set[str] = field(default_factory=set)

    def add_diff(self, diff: Diff, item: Crossed) -> None:
        displaced = self.kit.displaced_by(diff)
        is_same = item.outcome == "kept" and item.depends is None
        if is_same and diff.applies_to(self.new):
            return
        is_same = is_same and item.carried.verdict is not Verdict.PARTLY_UPSTREAM
        if is_same and diff.release is None:
            self._widen(diff)
        elif is_same and self._may_share(diff, item):
            self._share(diff)
        else:
            if diff.release and not displaced:
                self._left_in_folders |= item.old_paths | item.files.keys()
            if item.files:
                self._write_own(diff, item, displaced or (None if diff.release else diff))
                return
            for shared in (diff, displaced):
                if shared and shared.applies_to(self.new):
                    self._narrow(shared)

    def add_overrides(self, crossed: Sequence[Crossed]) -> None:
        shared = {o.target: o for o in self.kit.overrides if o.release is None}
        # Paths with and without vllm/ cannot stand side by side.
        may_share = all(o.name == f"{OVERRIDES_DIR}/{o.target}" for o in shared.values())
        overrides = [item for item in crossed if isinstance(item.carried.change, Override)]
        # A new line in an override's header could come between a diff and its context.
        diffs = (item for item in crossed if isinstance(item.carried.change, Diff))
        edited = {path for item in diffs for path in (*item.old_paths, *item.files)}
        for item in overrides:
            override = item.carried.change
            assert isinstance(override, Override)
            for path, file in item.files.items():
                assert file is not None
                is_same = (path, file.data) == (override.target, override.content)
                if is_same and override.release is None:
                    self._widen(override)
                    continue
                may_move = is_same and may_share and path not in edited
                if not (may_move and self._swap(override, shared.get(path))):
                    has_field = bool(override.header.releases)
                    content = with_comment_field(file.data, "Releases", None) if has_field else None
                    self.files[f"{OVERRIDES_DIR}/{self.new}/{path}"] = content or file.data
        covered = {path for item in overrides for path in item.files}
        for path, override in shared.items():
            if override.applies_to(self.new) and path not in covered:
                is_used_once = not override.header.releases and len(self._users(override)) < 2
                if path.endswith(".py") and not is_used_once:
                    self._narrow(override)
                else:
                    self._demote(override)
                    self.has_narrowed = True

    def writes(self) -> Writes:
        """The files, after each `series` that lists them."""
        series = series_without(self.kit, release_prefix(self.old), self._unlisted)
        for prefix, entries in self._listed.items():
            series |= series_with(self.kit, prefix, entries)
        return series | self.files

    def _widen(self, change: Change) -> None:
        if not change.applies_to(self.new):
            self.files[change.name] = _for(change, widened(change.header.releases, self.new))

    def _narrow(self, change: Change) -> None:
        users = list(filter(change.applies_to, self.others))
        self.files[change.name] = _for(change, narrowed(change.header.releases, self.new, users))
        self.has_narrowed = True

    def _may_share(self, diff: Diff, item: Crossed) -> bool:
        """Shared diffs apply first, so one that builds on a release's own cannot be shared."""
        if not diff.header.displaces:
            return self._left_in_folders.isdisjoint(item.old_paths | item.files.keys())
        return not any(
            rival.applies_to(self.old) or rival.applies_to(self.new)
            for rival in self.kit.diffs
            if rival.release is None and rival.header.displaces == diff.header.displaces
        )

    def _share(self, diff: Diff) -> None:
        name = diff.name.removeprefix(prefix_of(diff))
        self._unlisted.append(name)
        self.files[diff.name] = None
        content = _for(diff, widened([self.old], self.new))
        self._add(_SHARED, name, content, self.old, " -R" * diff.reverse)

    def _write_own(self, diff: Diff, item: Crossed, displaced: Diff | None) -> None:
        fields: dict[str, str | None] = {"Releases": None} if diff.header.releases else {}
        if displaced:
            fields["Displaces"] = displaced.name.removeprefix(_SHARED)
        if item.depends is not None:
            fields["Depends"] = item.depends or None
        content = with_fields(diff.content, fields) if fields else diff.content
        if item.outcome != "kept" or item.carried.verdict is not Verdict.APPLIES or diff.reverse:
            content = preamble(content) + render_diff(item.before, item.files)
        self._add(release_prefix(self.new), diff.name.removeprefix(prefix_of(diff)), content, "2")

    def _add(self, prefix: str, name: str, content: bytes, mark: str, options: str = "") -> None:
        """`mark` sets the name apart from one that is taken."""
        while prefix + name in self.files or (self.kit.root / prefix / name).exists():
            name = str(PurePosixPath(name).with_stem(f"{PurePosixPath(name).stem}-{mark}"))
        self.files[prefix + name] = content
        self._listed.setdefault(prefix, []).append(name + options)

    def _swap(self, override: Override, shared: Override | None) -> bool:
        """Make a release's override the shared one, unless several others use that."""
        if not override.target.endswith(".py") or (shared and len(self._users(shared)) > 1):
            return False
        if shared:
            self._demote(shared)
        self.files[override.name] = None
        content = _for(override, widened([self.old], self.new))
        self.files[f"{OVERRIDES_DIR}/{override.target}"] = content
        return True

    def _demote(self, shared: Override) -> None:
        users = self._users(shared)
        self.files |= {f"{OVERRIDES_DIR}/{r}/{shared.target}": shared.content for r in users}
        # One that no release uses stays as a backup, which kits ignore.
        self.files |= {} if users else {f"{shared.name}.orig": shared.content}
        self.files[shared.name] = None

    def _users(self, override: Override) -> list[str]:
        return [release for release in self.others if override in self.kit.changes_for(release)]


def _for(change: Change, releases: str) -> bytes:
    """Its content with another Releases field."""
    if isinstance(change, Override):
        return with_comment_field(change.content, "Releases", releases)
    return with_fields(change.content, {"Releases": releases})
