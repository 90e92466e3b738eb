"""Finds a kit and reads its files."""

from __future__ import annotations

import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vllm_graft.errors import GraftError, Problem, UsageError, refusal
from vllm_graft.kit import folders
from vllm_graft.kit.finding import enclosing_kit, require_whole_kit
from vllm_graft.kit.folders import OVERRIDES_DIR, PATCHES_DIR, is_kit, is_note
from vllm_graft.kit.header import diff_header, override_header
from vllm_graft.kit.limits import MAX_BYTES, MAX_KIT_BYTES, MAX_SOURCE_BYTES, require_size
from vllm_graft.kit.lock import LOCK_FILE, read_fitted
from vllm_graft.kit.model import Diff, Header, Kit, Override
from vllm_graft.kit.releases import release_order
from vllm_graft.kit.series import SERIES_FILE, Series, is_diff_name, read_series
from vllm_graft.kit.text import decode

__all__ = [
    "OVERRIDES_DIR",
    "PACKAGE_DIR",
    "PATCHES_DIR",
    "default_kit",
    "is_kit",
    "read_kit",
    "shipped_kit",
]

PACKAGE_DIR = Path(__file__).absolute().parents[1]

_HEAD_BYTES = 1 << 16
_DIFF_START = re.compile(r"^--- .*\n\+\+\+ .*\n@@", re.MULTILINE)
_OPENS_STRING = re.compile(r"\"{3}|'{3}")
_SITE = "site-packages/"
# Whether that package is installed is for the planner to say.
_NEIGHBOURS_FILE = re.compile(r"[A-Za-z_]\w*/(?!vllm/).+")


def shipped_kit() -> Path:
    """Our own kit: inside the wheel, or at the root of a source checkout."""
    packaged = PACKAGE_DIR / "shipped_kit"
    return packaged if is_kit(packaged) else PACKAGE_DIR.parents[1]


def default_kit() -> Path:
    """The kit that the current folder is in, else ours."""
    return enclosing_kit(Path.cwd()) or shipped_kit()


def read_kit(root: Path, *, while_writing: bool = False) -> Kit:
    """A folder in the kit's layout, a quilt folder, or a plain folder of overrides or diffs."""
    if not while_writing and (root / folders.KIT_JOURNAL).exists():
        raise refusal(
            "add, capture or rebase has not finished writing to this kit",
            "if it was interrupted, run it again: it first restores the kit",
        )
    require_whole_kit(root)
    if (root / LOCK_FILE).exists():
        with _reading(LOCK_FILE):
            require_size(_size(root / LOCK_FILE))
    source = _Source(root)
    releases = tuple(sorted(folders.release_folders(root), key=release_order))
    overrides = [_override(source, n, None, t) for n, t in folders.loose_overrides(root).items()]
    listings: list[tuple[str, str | None, list[str]]] = [("", None, folders.loose_diff_files(root))]
    for release in (None, *releases):
        below, skip = (f"{release}/", ()) if release else ("", releases)
        overrides += _overrides(source, f"{OVERRIDES_DIR}/{below}", release, skip)
        prefix = f"{PATCHES_DIR}/{below}"
        listings.append((prefix, release, list(folders.files(root / prefix, skip))))
    diffs: list[Diff] = []
    disabled: list[str] = []
    for prefix, release, files in listings:
        series = _series(source, prefix, files)
        diffs += (_diff(source, prefix + n, release, n in series.reverse) for n in series.names)
        disabled += (prefix + name for name in series.disabled)
    if not (overrides or diffs or is_kit(root)):
        what = "holds neither diffs nor overrides" if root.is_dir() else "is not a folder"
        hint = f"pass --kit with the folder that holds {PATCHES_DIR}/ or {OVERRIDES_DIR}/"
        raise UsageError(Problem(f"{root} is not a kit: it {what}", hint))
    for change in (*overrides, *diffs):
        if change.release and not change.applies_to(change.release):
            raise refusal(
                f"its Releases field leaves out {change.release}, so it would never apply",
                "correct or remove that field, then run `graft apply`",
                change=change.name,
            )
    fitted = read_fitted(root)
    accepted = fitted.union(releases) if releases else frozenset()
    kit = Kit(root, accepted, tuple(overrides), tuple(diffs), tuple(disabled), fitted)
    for diff in diffs:
        kit.displaced_by(diff)
    return kit


def _overrides(
    source: _Source, prefix: str, release: str | None, skip: tuple[str, ...]
) -> Iterator[Override]:
    files = list(folders.files(source.root / prefix, skip))
    implies_vllm = not any("vllm" in file.split("/")[:-1] for file in files)
    for file in files:
        if file.startswith("vllm/"):
            yield _override(source, prefix + file, release, file)
        elif file.startswith(_SITE) and "/" in file.removeprefix(_SITE):
            yield _override(source, prefix + file, release, file.removeprefix(_SITE))
        elif implies_vllm and not is_note(file):
            yield _override(source, prefix + file, release, f"vllm/{file}")
        elif _NEIGHBOURS_FILE.fullmatch(file) and not is_note(file):
            yield _override(source, prefix + file, release, file)
        elif not is_note(file):
            raise refusal(
                "an override must sit at its path under vllm/, or under another package",
                f"move it into {OVERRIDES_DIR}/vllm/ or {OVERRIDES_DIR}/RELEASE/vllm/, "
                "then run `graft pin`",
                change=prefix + file,
            )


def _override(source: _Source, name: str, release: str | None, target: str) -> Override:
    with _reading(name):
        is_parsed = target.endswith((".py", ".json"))
        content = source.read(name, MAX_SOURCE_BYTES if is_parsed else MAX_KIT_BYTES)
        if is_diff_name(name) or _opens_as_a_diff(content):
            folder = f"{PATCHES_DIR}/{release}/" if release else f"{PATCHES_DIR}/"
            raise refusal(
                "this is a diff, and among the overrides it would be copied and not applied",
                f"move it to {folder}NAME.patch, then run `graft apply`",
            )
        header = override_header(content) if target.endswith(".py") else Header()
    return Override(name, release, header, content, target)


def _series(source: _Source, prefix: str, files: list[str]) -> Series:
    if SERIES_FILE in files:
        series = read_series(source.read_text_file(prefix + SERIES_FILE), files, prefix)
    else:
        series = Series([file for file in files if is_diff_name(file) and "/" not in file])
    for file in sorted(set(files) - {*series.names, *series.disabled}):
        if not is_note(file) and _looks_like_a_diff(source.root / prefix / file):
            raise refusal(
                "this looks like a diff, but its name or folder means that it would never apply",
                f"make it {prefix}NAME.patch or list it in {prefix}{SERIES_FILE}, "
                "then run `graft apply`",
                change=prefix + file,
            )
        if prefix and file.startswith("vllm/") and not is_note(file):
            place = OVERRIDES_DIR + prefix.removeprefix(PATCHES_DIR) + file
            raise refusal(
                "this looks like an override, and among the diffs it would never apply",
                f"move it to {place}, then run `graft pin`",
                change=prefix + file,
            )
    return series


def _diff(source: _Source, name: str, release: str | None, reverse: bool) -> Diff:
    content = source.read_text_file(name)
    with _reading(name):
        return Diff(name, release, diff_header(content), content, reverse)


def _looks_like_a_diff(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        text = decode(stream.read(MAX_BYTES))
    return "\n@@" in text and "\n+++ " in text


def _opens_as_a_diff(content: bytes) -> bool:
    """Stricter than `_looks_like_a_diff`, since a module may quote a diff in a string."""
    head = decode(content[:_HEAD_BYTES])
    start = _DIFF_START.search(head)
    return start is not None and not _OPENS_STRING.search(head, 0, start.start())


class _Source:
    """Reads a kit's files, and refuses one before it reads it if it passes a limit."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._room = MAX_KIT_BYTES

    def read(self, name: str, limit: int) -> bytes:
        size = _size(self.root / name)
        self._room -= size
        if size > limit or self._room < 0:
            over = f"{limit >> 20} MiB" if size > limit else f"{MAX_KIT_BYTES >> 20} MiB a kit"
            hint = "take it out of the kit, and install it as a package of its own"
            raise refusal(f"it has {size:,} bytes, over the limit of {over}", hint)
        return (self.root / name).read_bytes()

    def read_text_file(self, name: str) -> bytes:
        with _reading(name):
            require_size(_size(self.root / name))
            return self.read(name, MAX_BYTES)


def _size(path: Path) -> int:
    """Refuses a pipe or a device, which could be read for ever."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise refusal("this is not a regular file", "remove it, then run `graft apply`")
    return status.st_size


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except GraftError as error:
        raise error.within(change=name) from None
