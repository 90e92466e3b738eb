"""A release's stock files, read from its wheel or from under whatever an install holds."""

from __future__ import annotations

import re
import zipfile
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from vllm_graft.authoring.index import Announce, latest_release, wheel_of
from vllm_graft.errors import GraftError, Problem, UsageError, refusal
from vllm_graft.install import Install, install_at
from vllm_graft.install.operations import Warn, reading
from vllm_graft.install.snapshot import Snapshot
from vllm_graft.install.tree import File, FolderIndex, Tree
from vllm_graft.kit.releases import is_release, release_of

LATEST = "latest"

_METADATA = re.compile(r"vllm-([^/]+)\.dist-info/METADATA")
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError)


class Wheel:
    """A wheel as a tree. Nothing is unpacked."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._archive = zipfile.ZipFile(path)
        except _DAMAGE as error:
            raise self._damaged(error) from None
        names = self._archive.namelist()
        versions = [match[1] for match in map(_METADATA.fullmatch, names) if match]
        if not versions or not is_release(release_of(versions[0])):
            hint = "pass a release, or a file such as vllm-0.35.0-cp38-abi3-linux_x86_64.whl"
            raise UsageError(Problem(f"{path} is not a wheel of vLLM", hint))
        self.release = release_of(versions[0])
        self._names = dict.fromkeys(filter(_is_package_file, names))
        self._index = FolderIndex()
        self._files: dict[str, File] = {}

    def read(self, path: str) -> File | None:
        if path in self._names and path not in self._files:
            entry = self._archive.getinfo(path)
            mode = 0o755 if entry.external_attr >> 16 & 0o111 else 0o644
            try:
                self._files[path] = File(self._archive.read(entry), mode)
            except _DAMAGE as error:
                raise self._damaged(error) from None
        return self._files.get(path)

    def paths(self, folder: str = "vllm") -> Iterable[str]:
        return self._index.below(self._names, folder)

    def _damaged(self, error: Exception) -> GraftError:
        return refusal(f"{self._path} is not a whole wheel: {error}", "delete it and get it again")


class InstalledStock:
    """An install without its kit. A file that someone has edited comes from the wheel."""

    def __init__(self, snapshot: Snapshot, wheel: Release) -> None:
        self._snapshot = snapshot
        self._wheel = wheel

    def read(self, path: str) -> File | None:
        file, record = self._snapshot.read(path), self._snapshot.stock_record
        if path in self._snapshot.managed or self._snapshot.install.record is None:
            return file
        if path not in record:
            return None
        if file and not record.contradicts(path, file.data):
            return file
        original = self._wheel.tree.read(path)
        if original is None or record.contradicts(path, original.data):
            raise refusal(
                f"it is edited, and the install did not come from {self._wheel.source}'s wheel",
                "pass the wheel that it came from: --wheel for capture, --from for the others",
                file=path,
            )
        return File(original.data, file.mode if file else original.mode)

    def paths(self, folder: str = "vllm") -> Iterable[str]:
        return (path for path in self._snapshot.paths(folder) if not path.endswith(".pyc"))


@dataclass(frozen=True)
class Release:
    """`source` opens it again: its name, a wheel's path, or a folder that holds `vllm/`."""

    name: str
    source: str
    announce: Announce
    opened: Tree | None = None

    @cached_property
    def tree(self) -> Tree:
        """Downloads the wheel, the first time that it is needed."""
        return self.opened or Wheel(wheel_of(self.name, self.announce))


def open_release(source: str, announce: Announce, warn: Warn) -> Release:
    """`source` is a release, `latest`, a wheel, or a folder that holds `vllm/`."""
    path = Path(source).absolute()
    name = latest_release() if source == LATEST else release_of(source.removeprefix("v"))
    if is_release(name) and "/" not in source and not source.endswith(".whl"):
        return Release(name, name, announce)
    if path.is_file():
        wheel = Wheel(path)
        return Release(wheel.release, str(path), announce, wheel)
    if source and path.is_dir():
        return installed_release(install_at(path), announce, warn)
    hint = f"pass a release such as 0.35.0, `{LATEST}`, or the path of a wheel"
    raise UsageError(Problem(f"{source!r} is neither a release nor a file", hint))


def installed_release(install: Install, announce: Announce, warn: Warn) -> Release:
    with reading(install, warn) as snapshot:
        stock = InstalledStock(snapshot, Release(install.release, install.release, announce))
    return Release(install.release, str(install.site), announce, stock)


def _is_package_file(name: str) -> bool:
    return name.startswith("vllm/") and not name.endswith("/") and ".." not in name.split("/")
