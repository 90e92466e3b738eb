"""An install as it is now, and the stock tree underneath whatever kit it holds."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from vllm_graft.install.loader import is_hooked
from vllm_graft.install.locate import Install
from vllm_graft.install.packages import Neighbours, Package
from vllm_graft.install.record import Record
from vllm_graft.install.state import Original
from vllm_graft.install.tree import Disk, File, FolderIndex, sha256_of
from vllm_graft.runtime.layout import RUNTIME_DIR


class Snapshot:
    """Reads as the stock tree, of vLLM and its neighbours. `disk` is the tree with the kit in it.

    `packages` are vLLM and the neighbours that hold part of a kit, and `managed` has the files of
    them all. `state`, `record` and `stock_record` are vLLM's.
    """

    def __init__(self, install: Install) -> None:
        self.install = install
        self.disk = Disk(install.site)
        self.vllm = vllm = Package(self.disk, "vllm", install.release, install.record)
        self.neighbours = Neighbours(self.disk)
        if state := vllm.state:
            # The files decide, not RECORD: a patched vllm/ may have been copied here without it.
            is_live = is_hooked(self.disk)
            if is_live and state.release != install.release:
                fault = f"a patched vLLM {state.release} was copied over vLLM {install.release}"
                raise vllm.beyond_repair(fault)
            is_unrecorded = install.record is not None and not vllm.is_recorded
            if not is_live and (is_unrecorded or state.release != install.release):
                vllm.take_as_reinstalled()

        self.state, self.reinstalled = vllm.state, vllm.reinstalled
        self.record, self.stock_record = vllm.record, vllm.stock_record
        self.packages = [vllm, *self.neighbours.patched]
        self._managers = {path: package for package in self.packages for path in package.managed}
        self.managed = {path: package.managed[path] for path, package in self._managers.items()}
        self.bookkeeping = {path for package in self.packages for path in package.bookkeeping}
        self._index = FolderIndex()

    def read(self, path: str) -> File | None:
        if path in self.managed:
            original = self.managed[path].stock
            return self._original(path, original) if original else None
        is_shown = self._holds(path) and not path.startswith(f"{RUNTIME_DIR}/")
        return self.disk.read(path) if is_shown else None

    def paths(self, folder: str = "vllm") -> Iterable[str]:
        if self._holds(folder):
            yield from (p for p in self.disk.paths(folder) if p not in self.managed)
            yield from (p for p in self._index.below(self.managed, folder) if self.managed[p].stock)

    def owner_of(self, path: str) -> Package:
        """The distribution that a path in the tree belongs to."""
        if path in self._managers:
            return self._managers[path]
        return (not path.startswith("vllm/") and self.neighbours.owner_of(path)) or self.vllm

    def record_for(self, path: str) -> Record:
        """The stock RECORD of the distribution that a path belongs to."""
        return self.owner_of(path).stock_record

    def condition(self, path: str) -> str:
        """`ok`, `missing`, back to `stock`, or `edited`: how a managed file stands."""
        managed, found = self.managed[path], sha256_of(self.disk.read(path))
        if found == managed.applied or path.endswith(".pyc"):
            return "ok"
        if found is None:
            return "missing"
        return "stock" if managed.stock and found == managed.stock.sha256 else "edited"

    def edited(self) -> list[str]:
        return [path for path in self.managed if self.condition(path) == "edited"]

    def differs_from_wheel(self, path: str) -> bool:
        """Whether someone changed this stock file before graft first saw it."""
        file = self.read(path)
        return file is not None and self.record_for(path).contradicts(path, file.data)

    def unmanaged_neighbours(self) -> dict[str, str | None]:
        """What the kit wrote to neighbours that no longer know of it, with the hashes it gave."""
        neighbours = self.state.neighbours if self.state else ()
        files = {path: sha256 for found in neighbours for path, sha256 in found.files.items()}
        return {path: sha256 for path, sha256 in files.items() if path not in self.managed}

    def require_restorable(self) -> None:
        """Refuse patched files that were copied here without what it takes to revert them."""
        for package in self.packages:
            if package.has_foreign_record and not package.reinstalled:
                fault = f"{package.name}'s files hold one kit, and its RECORD is that of another"
                raise package.beyond_repair(fault)
        for path, applied in self.unmanaged_neighbours().items():
            file, owner = self.read(path), self.owner_of(path)
            if file and file.sha256 == applied and not owner.record.vouches_for(path, file.data):
                fault = f"it is patched, but {owner.name}'s dist-info was not copied here with it"
                raise owner.beyond_repair(fault, path)

    def _holds(self, path: str) -> bool:
        top = path.partition("/")[0]
        return top == "vllm" or bool(self.neighbours.sharing(top))

    def _original(self, path: str, original: Original) -> File:
        package = self._managers[path]
        for place in (package.saved_at(original), path):
            saved = self.disk.read(place)
            if saved and saved.sha256 == original.sha256:
                file = File(saved.data, original.mode, original.mtime_ns, original.link)
                return file if self._link_holds(path, file) else replace(file, link=None)
        raise package.beyond_repair("the saved copy of the stock file is gone or damaged", path)

    def _link_holds(self, path: str, file: File) -> bool:
        """Whether the stock symlink would still lead to the stock content."""
        if file.link is None:
            return False
        target = (self.install.site / path).parent / file.link
        return target.is_file() and target.read_bytes() == file.data
