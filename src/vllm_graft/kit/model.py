"""A kit in memory."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from vllm_graft.errors import refusal
from vllm_graft.kit.diff import FileEdit, parse_diff
from vllm_graft.kit.ranges import covers
from vllm_graft.kit.releases import precedence


@dataclass(frozen=True)
class Header:
    """The DEP-3-style fields that open a change. All are optional.

    `releases` holds exact releases and ranges. `displaces` names a shared diff, and `depends`
    the modules and symbols that the change relies on.
    """

    description: str = ""
    kind: str = ""
    upstream: str = ""
    proof: str = ""
    releases: tuple[str, ...] = ()
    displaces: str = ""
    depends: tuple[str, ...] = ()

    @property
    def summary(self) -> str:
        return self.description.partition("\n")[0]

    @property
    def proofs(self) -> tuple[str, ...]:
        """The pytest node ids in the Proof field, one a line."""
        return tuple(filter(None, (line.strip() for line in self.proof.splitlines())))


@dataclass(frozen=True)
class Change:
    """One file of a kit. `name` is its path there, and `release` the release folder it is in."""

    form: ClassVar[str]

    name: str
    release: str | None
    header: Header
    content: bytes

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    def applies_to(self, release: str) -> bool:
        """Whether its folder and its header allow it there. Another change may displace it."""
        ranges = self.header.releases
        return self.release in (None, release) and (not ranges or covers(ranges, release))


@dataclass(frozen=True)
class Override(Change):
    """A file that takes the place of `target`, a path that starts with `vllm/`."""

    form = "override"

    target: str

    @property
    def is_loose(self) -> bool:
        """Whether its path in the kit leaves `vllm/` implied."""
        return not f"/{self.name}".endswith(f"/{self.target}")


@dataclass(frozen=True)
class Diff(Change):
    """A unified diff, or a mailbox of them. Its `series` may ask for it in reverse."""

    form = "diff"

    reverse: bool = False

    @property
    def sha256(self) -> str:
        return hashlib.sha256(b"-R\0" * self.reverse + self.content).hexdigest()

    def edits(self) -> list[FileEdit]:
        edits = parse_diff(self.content)
        return [edit.inverse() for edit in reversed(edits)] if self.reverse else edits


@dataclass(frozen=True)
class Kit:
    """Every release's changes. Within each tuple, shared changes come first.

    `releases` are the only ones that it accepts, or empty if it accepts all. `fitted` are those
    that its lock names so. `disabled` names the diffs that are commented out of a `series`.
    """

    root: Path
    releases: frozenset[str]
    overrides: tuple[Override, ...]
    diffs: tuple[Diff, ...]
    disabled: tuple[str, ...] = ()
    fitted: frozenset[str] = frozenset()

    def changes_for(self, release: str) -> tuple[Change, ...]:
        """The changes in the order they apply. A release's override displaces a shared one."""
        series = ".".join(release.split(".")[:2])
        if series != release and series in self.releases - self.fitted:
            raise refusal(
                f"the folder {series}/ would never apply, as no release of vLLM is named so",
                f"rename it {release}/, or share its changes and give each `Releases: {series}`",
            )
        if self.releases and release not in self.releases:
            known = sorted(self.releases, key=precedence)
            raise refusal(
                f"this kit is for vLLM {', '.join(known)}, not {release}",
                f"install vllm=={known[-1]}, or carry the kit over with `graft rebase {release}`",
            )
        overrides = {o.target: o for o in self.overrides if o.applies_to(release)}
        return (*overrides.values(), *self._diffs_for(release))

    def displaced_by(self, diff: Diff) -> Diff | None:
        """The shared diff whose place in the order this one takes, wherever this one applies."""
        if not (name := diff.header.displaces):
            return None
        shared = (d for d in self.diffs if d.release is None and not d.header.displaces)
        found = next((d for d in shared if name in (d.name, d.name.removeprefix("patches/"))), None)
        if found is None:
            raise refusal(
                f"its Displaces field names {name}, which is not a shared diff in its own place",
                "name one as patches/series does, or remove that field, then run `graft apply`",
                change=diff.name,
            )
        return found

    def _diffs_for(self, release: str) -> list[Diff]:
        places = {diff.name: diff for diff in self.diffs if not diff.header.displaces}
        for diff in self.diffs:
            if diff.applies_to(release) and (displaced := self.displaced_by(diff)):
                rival = places[displaced.name]
                if rival is not displaced and rival.release == diff.release:
                    raise refusal(
                        f"both it and {rival.name} displace {displaced.name} on vLLM {release}",
                        "narrow the Releases field of one, then run `graft apply`",
                        change=diff.name,
                    )
                places[displaced.name] = diff
        return [diff for diff in places.values() if diff.applies_to(release)]
