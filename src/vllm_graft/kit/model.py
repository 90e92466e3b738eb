"""A kit in memory."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from vllm_graft.errors import refusal
from vllm_graft.kit.diff import FileEdit, parse_diff
from vllm_graft.kit.releases import release_order


@dataclass(frozen=True)
class Header:
    """The DEP-3-style fields that open a change. All are optional."""

    description: str = ""
    kind: str = ""
    upstream: str = ""
    proof: str = ""
    releases: tuple[str, ...] = ()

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
        return self.release in (None, release) and release in (self.header.releases or (release,))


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

    `disabled` names the diffs that are commented out of a `series`.
    """

    root: Path
    releases: frozenset[str]
    overrides: tuple[Override, ...]
    diffs: tuple[Diff, ...]
    disabled: tuple[str, ...] = ()

    def changes_for(self, release: str) -> tuple[Change, ...]:
        """The changes in the order they apply. A release's override displaces a shared one."""
        if self.releases and release not in self.releases:
            known = sorted(self.releases, key=release_order)
            raise refusal(
                f"this kit is for vLLM {', '.join(known)}, not {release}",
                f"install vllm=={known[-1]}, or carry the kit over with `graft rebase {release}`",
            )
        overrides = {o.target: o for o in self.overrides if o.applies_to(release)}
        return (*overrides.values(), *(d for d in self.diffs if d.applies_to(release)))
