"""Finds a kit and reads its folders."""

from collections.abc import Callable, Iterator
from pathlib import Path

from vllm_graft.errors import GraftError, Problem, UsageError, refusal
from vllm_graft.kit.header import diff_header, override_header
from vllm_graft.kit.model import Diff, Header, Kit, Override
from vllm_graft.kit.releases import is_release, release_order
from vllm_graft.kit.series import SERIES_FILE, is_diff_name, order_by_series
from vllm_graft.kit.text import decode

OVERRIDES_DIR = "vendor_overrides"
PATCHES_DIR = "patches"
PACKAGE_DIR = Path(__file__).absolute().parents[1]

_LITTER_SUFFIXES = ("~", ".orig", ".rej", ".bak", ".pyc")
_NOTE_SUFFIXES = (".md", ".rst")


def is_kit(folder: Path) -> bool:
    return (folder / OVERRIDES_DIR).is_dir() or (folder / PATCHES_DIR).is_dir()


def shipped_kit() -> Path:
    """Our own kit: inside the wheel, or at the root of a source checkout."""
    packaged = PACKAGE_DIR / "shipped_kit"
    return packaged if is_kit(packaged) else PACKAGE_DIR.parents[1]


def default_kit() -> Path:
    """The current folder if it is a kit, else ours."""
    return Path.cwd() if is_kit(Path.cwd()) else shipped_kit()


def read_kit(root: Path) -> Kit:
    if not is_kit(root):
        raise UsageError(
            Problem(
                f"{root} is not a kit: it has neither {OVERRIDES_DIR}/ nor {PATCHES_DIR}/",
                "pass --kit with the folder that holds one of them",
            )
        )
    releases = {
        entry.name
        for folder in (OVERRIDES_DIR, PATCHES_DIR)
        for entry in (root / folder).glob("*")
        if entry.is_dir() and is_release(entry.name)
    }
    scopes = (None, *sorted(releases, key=release_order))
    kit = Kit(
        root=root,
        releases=frozenset(releases),
        overrides=tuple(o for release in scopes for o in _overrides(root, release)),
        diffs=tuple(d for release in scopes for d in _diffs(root, release)),
    )
    for change in (*kit.overrides, *kit.diffs):
        if change.release and not change.applies_to(change.release):
            raise refusal(
                f"its Releases field leaves out {change.release}, so it would never apply",
                "correct or remove that field, then run `graft apply`",
                change=change.name,
            )
    return kit


def _overrides(root: Path, release: str | None) -> Iterator[Override]:
    folder = f"{OVERRIDES_DIR}/{release}" if release else OVERRIDES_DIR
    for target in _files(root / folder, skip_releases=release is None):
        name = f"{folder}/{target}"
        if target.startswith("vllm/"):
            content = (root / name).read_bytes()
            is_module = target.endswith(".py")
            header = _read_header(override_header, name, content) if is_module else Header()
            yield Override(name, release, header, content, target)
        elif not _is_note(target):
            raise refusal(
                "an override must sit at its path under vllm/",
                f"move it into {OVERRIDES_DIR}/vllm/ or {OVERRIDES_DIR}/RELEASE/vllm/, "
                "then run `graft pin`",
                change=name,
            )


def _diffs(root: Path, release: str | None) -> Iterator[Diff]:
    folder = f"{PATCHES_DIR}/{release}" if release else PATCHES_DIR
    files = list(_files(root / folder, skip_releases=release is None))
    if SERIES_FILE in files:
        ordered = order_by_series((root / folder / SERIES_FILE).read_bytes(), files, folder)
    else:
        ordered = [file for file in files if is_diff_name(file) and "/" not in file]
    for file in sorted(set(files) - set(ordered)):
        if not _is_note(file) and "\n@@" in decode((root / folder / file).read_bytes()):
            raise refusal(
                "this looks like a diff, but its name or folder means that it would never apply",
                f"make it {folder}/NAME.patch or list it in {folder}/{SERIES_FILE}, "
                "then run `graft apply`",
                change=f"{folder}/{file}",
            )
    for file in ordered:
        name = f"{folder}/{file}"
        content = (root / name).read_bytes()
        yield Diff(name, release, _read_header(diff_header, name, content), content)


def _files(folder: Path, *, skip_releases: bool = False) -> Iterator[str]:
    """Paths below `folder`, by name, without what editors and Python leave behind."""
    for entry in sorted(folder.iterdir()) if folder.is_dir() else ():
        name = entry.name
        if name.startswith(".") or name == "__pycache__" or name.endswith(_LITTER_SUFFIXES):
            continue
        if not entry.is_dir():
            yield name
        elif not (skip_releases and is_release(name)):
            yield from (f"{name}/{below}" for below in _files(entry))


def _is_note(path: str) -> bool:
    return path.endswith(_NOTE_SUFFIXES) or Path(path).stem.upper() in ("README", "LICENSE")


def _read_header(read: Callable[[bytes], Header], name: str, content: bytes) -> Header:
    try:
        return read(content)
    except GraftError as error:
        raise error.within(change=name) from None
