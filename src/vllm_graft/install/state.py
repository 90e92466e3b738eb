"""What an install remembers about the kit in it: `vllm/_graft/state.json`."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from vllm_graft.errors import refusal
from vllm_graft.install import notes
from vllm_graft.install.record import Displaced
from vllm_graft.install.tree import File
from vllm_graft.runtime.layout import ORIGINALS_DIR, READABLE_FORMATS, STATE_FILE, STATE_FORMAT


def reinstall(distribution: str) -> str:
    name = "vLLM" if distribution == "vllm" else distribution
    return f"run `pip install --force-reinstall --no-deps` on this {name}, then `graft apply`"


REINSTALL = reinstall("vllm")

_OUR_PATH = re.compile(r"vllm/.+|vllm-[^/]+\.dist-info/RECORD")
_NEIGHBOURS_PATH = re.compile(r"(?!vllm/)(\w+|[^/]+\.dist-info)/.+")


@dataclass(frozen=True)
class Original:
    """A stock file, whose content is saved under its hash."""

    sha256: str
    mode: int
    mtime_ns: int | None
    link: str | None

    @classmethod
    def of(cls, file: File) -> Original:
        return cls(file.sha256, file.mode, file.mtime_ns, file.link)

    @property
    def saved_at(self) -> str:
        return f"{ORIGINALS_DIR}/{self.sha256}"


@dataclass(frozen=True)
class ManagedFile:
    """`stock` is None for a file that the kit adds; `applied`, a hash, for one that it deletes."""

    stock: Original | None
    applied: str | None


@dataclass(frozen=True)
class AppliedChange:
    """A change of one `kit`, the files that it reached, and what the user should know about it."""

    name: str
    form: str
    sha256: str
    files: list[str]
    notes: list[str]
    kit: str = ""


@dataclass(frozen=True)
class Neighbour:
    """Another distribution, and the hash of each file that the kit gives it, or None if deleted."""

    name: str
    version: str
    files: dict[str, str | None]


@dataclass(frozen=True)
class State:
    """`kits` are the names of the stack's kits. Format 1 has one kit, without a name.

    A neighbour has a state too, of its own `files` and `displaced_rows`, with its own version.
    """

    release: str
    digest: str
    changes: list[AppliedChange]
    files: dict[str, ManagedFile]
    displaced_rows: Displaced
    sources: dict[str, str]
    kits: Sequence[str] = ("",)
    neighbours: Sequence[Neighbour] = ()

    def __bytes__(self) -> bytes:
        changes = [vars(c) | {"notes": list(map(notes.stored, c.notes))} for c in self.changes]
        fields = {"format": STATE_FORMAT, **vars(self), "changes": changes}
        return json.dumps(fields, default=vars).encode() + b"\n"

    @classmethod
    def parse(cls, data: bytes, path: str = STATE_FILE, distribution: str = "vllm") -> State:
        try:
            fields = json.loads(data)
            require_format(fields["format"], path)
            state = cls(
                release=fields["release"],
                digest=fields["digest"],
                changes=[
                    AppliedChange(**change | {"notes": list(map(notes.restored, change["notes"]))})
                    for change in fields["changes"]
                ],
                files={
                    path: ManagedFile(file["stock"] and Original(**file["stock"]), file["applied"])
                    for path, file in fields["files"].items()
                },
                displaced_rows=[(index, row) for index, row in fields["displaced_rows"]],
                sources=fields.get("sources", {}),
                kits=list(fields.get("kits", [""])),
                neighbours=[
                    Neighbour(found["name"], found["version"], dict(found["files"]))
                    for found in fields.get("neighbours", ())
                ],
            )
            state._check(is_neighbours=distribution != "vllm")
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise refusal("this file is damaged", reinstall(distribution), file=path) from None
        return state

    def _check(self, *, is_neighbours: bool) -> None:
        """Raise unless each value is of the kind that graft writes."""
        texts = [self.release, self.digest, *(row for _, row in self.displaced_rows)]
        numbers = [index for index, _ in self.displaced_rows]
        for change in self.changes:
            texts += [change.name, change.form, change.sha256, *change.files, *change.notes]
        if not {change.kit for change in self.changes} <= set(map(str, self.kits)):
            raise ValueError
        for found in self.neighbours:
            texts += [found.name, *(checked_path(p, is_neighbours=True) for p in found.files)]
        for path, file in self.files.items():
            checked_path(path, is_neighbours=is_neighbours)
            if file.stock is not None:
                checked_path(file.stock.saved_at)
                texts.append(file.stock.link or path)
                numbers += [file.stock.mode, file.stock.mtime_ns or 0]
        if not all(isinstance(text, str) and text for text in texts):
            raise ValueError
        if not all(isinstance(number, int) and abs(number) < 1 << 63 for number in numbers):
            raise ValueError


def checked_path(path: str, *, is_neighbours: bool = False) -> str:
    """A path from a state or the journal. Graft writes only to packages and their dist-info."""
    form = _NEIGHBOURS_PATH if is_neighbours else _OUR_PATH
    if not form.fullmatch(path) or ".." in path.split("/") or not path.isprintable():
        raise ValueError(path)
    return path


def require_format(found: object, path: str) -> None:
    if found not in READABLE_FORMATS:
        raise refusal(
            f"it has format {found}, and this version of graft reads none after {STATE_FORMAT}",
            "run `graft revert` with the version of graft that applied the kit",
            file=path,
        )
