"""The distributions in vLLM's site folder, each with its own RECORD and its own part of a kit.

A neighbour keeps its state and its stock files in its dist-info. Reinstalling vLLM then leaves what
is needed to revert it, and reinstalling the neighbour takes them away with its patched files.
"""

from __future__ import annotations

import os
from functools import cached_property

from vllm_graft.errors import GraftError, refusal
from vllm_graft.install.record import Record
from vllm_graft.install.state import ManagedFile, Original, State, reinstall
from vllm_graft.install.tree import Disk
from vllm_graft.runtime.layout import NEIGHBOUR_DIR, RUNTIME_DIR

_DIST_INFO = ".dist-info"


class Package:
    """One distribution as it is now. `home` is the folder of its state and its saved originals."""

    def __init__(self, disk: Disk, name: str, version: str, record_path: str | None) -> None:
        self.name, self.version, self.record_path = name, version, record_path
        self._disk = disk
        dist_info = (record_path or "").rpartition("/")[0]
        self.home = RUNTIME_DIR if name == "vllm" else f"{dist_info}/{NEIGHBOUR_DIR}"
        self.state_file = f"{self.home}/state.json"
        record, state = record_path and disk.read(record_path), disk.read(self.state_file)
        self.record = Record.parse(record.data if record else b"")
        self.state = State.parse(state.data, self.state_file, name) if state else None
        self.bookkeeping = {self.state_file, *disk.paths(f"{self.home}/originals")}
        self.managed = self.state.files if self.state else {}
        self.reinstalled = False
        self.is_recorded = self.state_file in self.record
        # As when one patched package is copied over another, which keeps its dist-info.
        self.has_foreign_record = bool(
            state and self.record.contradicts(self.state_file, state.data)
        )

    @classmethod
    def beside_vllm(cls, disk: Disk, dist_info: str) -> Package:
        name, _, version = dist_info.removesuffix(_DIST_INFO).partition("-")
        package = cls(disk, name, version, f"{dist_info}/RECORD")
        if package.state and not package.is_recorded:
            package.take_as_reinstalled()
        return package

    def take_as_reinstalled(self) -> None:
        """An installer that does not uninstall first leaves our state, and the files we added."""
        self.reinstalled = True
        self.managed = {p: m for p, m in self.managed.items() if self._is_left_over(p, m)}

    @cached_property
    def stock_record(self) -> Record:
        if not (self.state and self.is_recorded) or self.reinstalled:
            return self.record
        saved = (self.saved_at(m.stock) for m in self.managed.values() if m.stock)
        ours = {*self.managed, *self.bookkeeping, *saved}
        return self.record.restored(ours, self.state.displaced_rows)

    @cached_property
    def folders(self) -> set[str]:
        """Those that hold its files, at any depth."""
        folders: set[str] = set()
        for folder in self.stock_record.paths():
            while (folder := folder.rpartition("/")[0]) and folder not in folders:
                folders.add(folder)
        return folders

    def saved_at(self, original: Original) -> str:
        return f"{self.home}/originals/{original.sha256}"

    def beyond_repair(self, fault: str, path: str | None = None) -> GraftError:
        return refusal(fault, reinstall(self.name), file=path)

    def _is_left_over(self, path: str, managed: ManagedFile) -> bool:
        file = self._disk.read(path)
        if file is None or self.record.vouches_for(path, file.data):
            return False
        return file.sha256 == managed.applied or (not managed.stock and path not in self.record)


class Neighbours:
    """The other distributions. No RECORD is read until a path outside `vllm/` is asked for."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        names = (name for name in sorted(os.listdir(disk.site)) if name.endswith(_DIST_INFO))
        self._dist_infos = [name for name in names if not name.startswith("vllm-")]
        self._opened: dict[str, Package] = {}
        self._sharing: dict[str, list[Package]] = {}
        self.patched = [
            self._open(name)
            for name in self._dist_infos
            if os.path.isdir(f"{disk.site}/{name}/{NEIGHBOUR_DIR}")
        ]

    def sharing(self, top: str) -> list[Package]:
        """Those with files in this folder: several, if it is a namespace package."""
        if top not in self._sharing:
            is_package = top.isidentifier() and os.path.isdir(f"{self._disk.site}/{top}")
            start = os.fsencode(f"\n{top}/")
            found = (name for name in self._dist_infos if is_package and start in self._rows(name))
            self._sharing[top] = list(map(self._open, found))
        return self._sharing[top]

    def owner_of(self, path: str) -> Package | None:
        """The one that lists the file or, for a new file, the folder nearest to it."""
        sharing = self.sharing(path.partition("/")[0])
        if len(sharing) < 2:
            return next(iter(sharing), None)
        listing = [package for package in sharing if path in package.stock_record]
        if listing[1:]:
            names = " and ".join(f"{package.name} {package.version}" for package in listing)
            hint = "uninstall them, install only the one that vLLM uses, then run `graft apply`"
            raise refusal(f"{names} have each installed this file", hint, file=path)
        while not listing and (path := path.rpartition("/")[0]):
            listing = [package for package in sharing if path in package.folders]
        return (listing or sharing)[0]

    def _rows(self, dist_info: str) -> bytes:
        try:
            return b"\n" + (self._disk.site / dist_info / "RECORD").read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return b""

    def _open(self, dist_info: str) -> Package:
        if dist_info not in self._opened:
            self._opened[dist_info] = Package.beside_vllm(self._disk, dist_info)
        return self._opened[dist_info]
