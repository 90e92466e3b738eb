"""Finds a kit and reads its files."""

import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vllm_graft.errors import GraftError, Problem, UsageError, refusal
from vllm_graft.kit import folders
from vllm_graft.kit.folders import OVERRIDES_DIR, PATCHES_DIR, is_kit, is_note
from vllm_graft.kit.header import diff_header, override_header
from vllm_graft.kit.limits import MAX_BYTES, require_size
from vllm_graft.kit.lock import read_fitted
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

_SITE = "site-packages/"
# Whether that package is installed is for the planner to say.
_NEIGHBOURS_FILE = re.compile(r"[A-Za-z_]\w*/(?!vllm/).+")


def shipped_kit() -> Path:
    """Our own kit: inside the wheel, or at the root of a source checkout."""
    packaged = PACKAGE_DIR / "shipped_kit"
    return packaged if is_kit(packaged) else PACKAGE_DIR.parents[1]


def default_kit() -> Path:
    """The current folder if it is a kit, else ours."""
    return Path.cwd() if is_kit(Path.cwd()) else shipped_kit()


def read_kit(root: Path, *, while_writing: bool = False) -> Kit:
    """A folder in the kit's layout, a quilt folder, or a plain folder of overrides or diffs."""
    if not while_writing and (root / folders.KIT_JOURNAL).exists():
        raise refusal(
            "add, capture or rebase has not finished writing to this kit",
            "if it was interrupted, run it again: it first restores the kit",
        )
    releases = tuple(sorted(folders.release_folders(root), key=release_order))
    overrides = [_override(root, n, None, t) for n, t in folders.loose_overrides(root).items()]
    listings: list[tuple[str, str | None, list[str]]] = [("", None, folders.loose_diff_files(root))]
    for release in (None, *releases):
        below, skip = (f"{release}/", ()) if release else ("", releases)
        overrides += _overrides(root, f"{OVERRIDES_DIR}/{below}", release, skip)
        prefix = f"{PATCHES_DIR}/{below}"
        listings.append((prefix, release, list(folders.files(root / prefix, skip))))
    diffs: list[Diff] = []
    disabled: list[str] = []
    for prefix, release, files in listings:
        series = _series(root, prefix, files)
        diffs += (_diff(root, prefix + n, release, n in series.reverse) for n in series.names)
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
    root: Path, prefix: str, release: str | None, skip: tuple[str, ...]
) -> Iterator[Override]:
    files = list(folders.files(root / prefix, skip))
    implies_vllm = not any("vllm" in file.split("/")[:-1] for file in files)
    for file in files:
        if file.startswith("vllm/"):
            yield _override(root, prefix + file, release, file)
        elif file.startswith(_SITE) and "/" in file.removeprefix(_SITE):
            yield _override(root, prefix + file, release, file.removeprefix(_SITE))
        elif implies_vllm and not is_note(file):
            yield _override(root, prefix + file, release, f"vllm/{file}")
        elif _NEIGHBOURS_FILE.fullmatch(file) and not is_note(file):
            yield _override(root, prefix + file, release, file)
        elif not is_note(file):
            raise refusal(
                "an override must sit at its path under vllm/, or under another package",
                f"move it into {OVERRIDES_DIR}/vllm/ or {OVERRIDES_DIR}/RELEASE/vllm/, "
                "then run `graft pin`",
                change=prefix + file,
            )


def _override(root: Path, name: str, release: str | None, target: str) -> Override:
    with _reading(name):
        _size(root / name)
        content = (root / name).read_bytes()
        header = override_header(content) if target.endswith(".py") else Header()
    return Override(name, release, header, content, target)


def _series(root: Path, prefix: str, files: list[str]) -> Series:
    if SERIES_FILE in files:
        series = read_series(_read_small(root, prefix + SERIES_FILE), files, prefix)
    else:
        series = Series([file for file in files if is_diff_name(file) and "/" not in file])
    for file in sorted(set(files) - {*series.names, *series.disabled}):
        if not is_note(file) and _looks_like_a_diff(root / prefix / file):
            raise refusal(
                "this looks like a diff, but its name or folder means that it would never apply",
                f"make it {prefix}NAME.patch or list it in {prefix}{SERIES_FILE}, "
                "then run `graft apply`",
                change=prefix + file,
            )
    return series


def _diff(root: Path, name: str, release: str | None, reverse: bool) -> Diff:
    content = _read_small(root, name)
    with _reading(name):
        return Diff(name, release, diff_header(content), content, reverse)


def _looks_like_a_diff(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        text = decode(stream.read(MAX_BYTES))
    return "\n@@" in text and "\n+++ " in text


def _read_small(root: Path, name: str) -> bytes:
    with _reading(name):
        require_size(_size(root / name))
        return (root / name).read_bytes()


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
