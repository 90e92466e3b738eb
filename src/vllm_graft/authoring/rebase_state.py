"""A rebase that has stopped for the user: `.graft-rebase/` in the kit."""

from __future__ import annotations

import json
import shutil
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from pathlib import Path

from vllm_graft.authoring.kit_files import from_text, to_text
from vllm_graft.authoring.render import Files, differing, same
from vllm_graft.authoring.working_files import is_litter
from vllm_graft.errors import refusal
from vllm_graft.install.durable import replace_file
from vllm_graft.install.tree import Disk, File, Tree
from vllm_graft.kit.text import encode, entries

FOLDER = ".graft-rebase"
STATE_FILE = f"{FOLDER}/state.json"
UPSTREAM_DIFF = f"{FOLDER}/upstream.diff"
DEPENDS = f"{FOLDER}/depends"

_FORMAT = 1


@dataclass
class RebaseState:
    """`old` and `new` are the name and the source of each release.

    Each run replays the kit from its first change. `seen` holds the name and hash of each change
    up to the last stop, and `resolutions` what the user made of each earlier stop: None to skip.
    `stop` names the change whose files are laid out for editing. `depends` holds the Depends field
    of each diff for which the user changed it.
    """

    old: list[str]
    new: list[str]
    seen: list[list[str]] = field(default_factory=list)
    resolutions: dict[str, Files | None] = field(default_factory=dict)
    stop: str | None = None
    depends: dict[str, str] = field(default_factory=dict)

    def save(self, root: Path) -> None:
        resolutions = {
            name: None if files is None else {path: _fields(f) for path, f in files.items()}
            for name, files in self.resolutions.items()
        }
        fields = {"format": _FORMAT, **asdict(self), "resolutions": resolutions}
        replace_file(root / FOLDER / ".gitignore", b"*\n")
        replace_file(root / STATE_FILE, json.dumps(fields).encode())

    @classmethod
    def load(cls, root: Path) -> RebaseState | None:
        if not (root / STATE_FILE).exists():
            return None
        try:
            fields = json.loads((root / STATE_FILE).read_bytes())
            if fields.pop("format") != _FORMAT:
                raise ValueError
            fields["resolutions"] = {
                name: files
                and {path: f and File(from_text(f[0]) or b"", f[1]) for path, f in files.items()}
                for name, files in fields["resolutions"].items()
            }
            return cls(**fields)
        except (ValueError, LookupError, TypeError, AttributeError):
            fault = "this file is damaged, or another version of graft wrote it"
            hint = f"save your edits from {FOLDER}/, then run `graft rebase --abort`"
            raise refusal(fault, hint, file=STATE_FILE) from None


def lay_out(root: Path, tree: Tree, files: Files, upstream_diff: str) -> None:
    """Write the release's modules, with `files` over them: a conflict may be resolved in any."""
    wanted = {
        path: files[path] if path in files else tree.read(path) for path in _laid_out(tree, files)
    }
    # From one stop to the next, only a few of some thousands of files differ.
    disk = Disk(root / FOLDER)
    found = {path: disk.read(path) for path in working_paths(disk)}
    for path, file in found.items():
        if file is None or not same(file, wanted.get(path)):
            (root / FOLDER / path).unlink()
    for path, file in wanted.items():
        if file and not same(found.get(path), file):
            target = root / FOLDER / path
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(file.data)
            target.chmod(file.mode | 0o600)
    (root / UPSTREAM_DIFF).unlink(missing_ok=True)
    if upstream_diff:
        (root / UPSTREAM_DIFF).write_bytes(encode(upstream_diff))


def lay_out_depends(root: Path, names: Collection[str]) -> None:
    """A diff's header is in none of the files, so its Depends field gets one of its own."""
    (root / DEPENDS).unlink(missing_ok=True)
    if names:
        lines = ["# The symbols that the diff depends on in the new release, one a line.", *names]
        (root / DEPENDS).write_bytes(encode("\n".join(lines) + "\n"))


def read_depends(root: Path) -> list[str] | None:
    if not (root / DEPENDS).exists():
        return None
    lines = entries((root / DEPENDS).read_bytes())
    return [name for _, line in lines for name in line.replace(",", " ").split()]


def read_back(root: Path, tree: Tree, laid_over: Collection[str]) -> Files:
    """How the files that were laid out now differ from `tree`."""
    disk = Disk(root / FOLDER)
    if disk.read("vllm/__init__.py") is None:
        hint = "put it back, or run `graft rebase --skip` or `graft rebase --abort`"
        raise refusal(f"{FOLDER}/vllm/ is gone or incomplete", hint)
    paths = {
        *_laid_out(tree, laid_over),
        *(path for path in working_paths(disk) if not is_litter(path)),
    }
    return differing(tree, {path: disk.read(path) for path in sorted(paths)})


def working_paths(disk: Disk) -> list[str]:
    """The files in a working folder's packages."""
    tops = (entry.name for entry in disk.site.iterdir() if entry.is_dir())
    return [path for top in tops for path in disk.paths(top)]


def clear(root: Path) -> None:
    (root / STATE_FILE).unlink(missing_ok=True)
    if (root / FOLDER).exists():
        shutil.rmtree(root / FOLDER)


def _fields(file: File | None) -> list[object] | None:
    return [to_text(file.data), file.mode] if file else None


def _laid_out(tree: Tree, laid_over: Collection[str]) -> set[str]:
    return {*(path for path in tree.paths() if path.endswith(".py")), *laid_over}
