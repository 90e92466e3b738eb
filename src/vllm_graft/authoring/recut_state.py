"""A re-cut that has stopped at a conflict: `.graft-add/` in the kit."""

from __future__ import annotations

import json
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

from vllm_graft.authoring.kit_files import from_text, to_text
from vllm_graft.authoring.merge import marker_line
from vllm_graft.authoring.rebase_state import working_paths
from vllm_graft.authoring.render import Files, differing
from vllm_graft.authoring.working_files import is_litter
from vllm_graft.errors import GraftError, Problem, refusal
from vllm_graft.install.durable import replace_file
from vllm_graft.install.tree import Disk, Tree, sha256_of
from vllm_graft.kit import Diff
from vllm_graft.kit.header import diff_header

FOLDER = ".graft-add"
ABORT = "run `graft add --abort`"

_STATE_FILE = f"{FOLDER}/state.json"


@dataclass(frozen=True)
class RecutState:
    """`name`, `folder` and `content` are the diff's. `new` is the source of the new release.

    `bases` has the hash of each file that is laid out, as it was without the diff.
    """

    name: str
    folder: str | None
    content: str | None
    old: str
    new: str
    excluded: list[str]
    bases: dict[str, str | None]

    @property
    def diff(self) -> Diff:
        content = from_text(self.content) or b""
        return Diff(self.name, self.folder, diff_header(content), content)


def lay_out(
    root: Path, diff: Diff, old: str, new: str, excluded: list[str], before: Tree, files: Files
) -> None:
    replace_file(root / FOLDER / ".gitignore", b"*\n")
    for path, file in files.items():
        if file:
            replace_file(root / FOLDER / path, file.data)
            (root / FOLDER / path).chmod(file.mode | 0o600)
    bases = {path: sha256_of(before.read(path)) for path in files}
    state = RecutState(diff.name, diff.release, to_text(diff.content), old, new, excluded, bases)
    replace_file(root / _STATE_FILE, json.dumps(asdict(state)).encode())


def load(root: Path) -> RecutState:
    if not (root / FOLDER).exists():
        raise refusal("no diff is being re-cut", "run `graft add FILE --from RELEASE`")
    try:
        return RecutState(**json.loads((root / _STATE_FILE).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        hint = f"save your edits from {FOLDER}/, then {ABORT}"
        raise refusal("this file is missing or damaged", hint, file=_STATE_FILE) from None


def read_back(root: Path, state: RecutState, before: Tree) -> Files:
    """The user's resolution. A file that they copied in counts too."""
    if stale := [p for p, sha256 in state.bases.items() if sha256_of(before.read(p)) != sha256]:
        fault = "the kit or vLLM has changed this file since it was laid out"
        raise refusal(fault, f"put that back, or save your edits and {ABORT}", file=stale[0])
    disk = Disk(root / FOLDER)
    copied = (path for path in working_paths(disk) if not is_litter(path))
    files = {path: disk.read(path) for path in sorted({*state.bases, *copied})}
    problems = []
    for path, file in files.items():
        stock = before.read(path)
        if file and (line := marker_line(file.data, stock.data if stock else b"")):
            hint = "edit that file, then run `graft add --continue`"
            fault = f"line {line} still has a conflict marker"
            problems.append(Problem(fault, hint, file=f"{FOLDER}/{path}"))
    if problems:
        raise GraftError(*problems)
    return differing(before, files)


def clear(root: Path) -> None:
    (root / _STATE_FILE).unlink(missing_ok=True)
    shutil.rmtree(root / FOLDER)
