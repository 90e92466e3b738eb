"""An install as it is now, and the stock tree underneath whatever kit it holds."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from vllm_graft.errors import refusal
from vllm_graft.install.locate import Install
from vllm_graft.install.record import Record
from vllm_graft.install.state import REINSTALL, ManagedFile, Original, State
from vllm_graft.install.tree import Disk, File, sha256_of
from vllm_graft.runtime.layout import ORIGINALS_DIR, RUNTIME_DIR, STATE_FILE


class Snapshot:
    """Reads as the stock tree. `disk` is the tree with the kit in it."""

    def __init__(self, install: Install) -> None:
        self.install = install
        self.disk = Disk(install.site)
        record_file = self.disk.read(install.record) if install.record else None
        self.record = Record.parse(record_file.data if record_file else b"")
        state_file = self.disk.read(STATE_FILE)
        self.state = State.parse(state_file.data) if state_file else None
        self.bookkeeping = {STATE_FILE, *self.disk.paths(ORIGINALS_DIR)}

        self.managed = self.state.files if self.state else {}
        self.stock_record = self.record
        # An installer that does not uninstall first leaves our state behind, but not our rows.
        self.reinstalled = self.state is not None and (
            self.state.release != install.release
            or (record_file is not None and STATE_FILE not in self.record)
        )
        if self.reinstalled:
            self.managed = {p: m for p, m in self.managed.items() if self._is_left_over(p, m)}
        elif self.state:
            saved = (m.stock.saved_at for m in self.managed.values() if m.stock)
            ours = {*self.managed, *self.bookkeeping, *saved}
            self.stock_record = self.record.restored(ours, self.state.displaced_rows)

    def read(self, path: str) -> File | None:
        if path in self.managed:
            original = self.managed[path].stock
            return self._original(path, original) if original else None
        return None if path.startswith(f"{RUNTIME_DIR}/") else self.disk.read(path)

    def paths(self, folder: str = "vllm") -> Iterable[str]:
        yield from (p for p in self.disk.paths(folder) if p not in self.managed)
        yield from (p for p, m in self.managed.items() if m.stock and p.startswith(f"{folder}/"))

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
        return file is not None and self.stock_record.contradicts(path, file.data)

    def _is_left_over(self, path: str, managed: ManagedFile) -> bool:
        file = self.disk.read(path)
        if file is None or self.record.vouches_for(path, file.data):
            return False
        return file.sha256 == managed.applied or (not managed.stock and path not in self.record)

    def _original(self, path: str, original: Original) -> File:
        for place in (original.saved_at, path):
            saved = self.disk.read(place)
            if saved and saved.sha256 == original.sha256:
                file = File(saved.data, original.mode, original.mtime_ns, original.link)
                return file if self._link_holds(path, file) else replace(file, link=None)
        raise refusal("the saved copy of the stock file is gone or damaged", REINSTALL, file=path)

    def _link_holds(self, path: str, file: File) -> bool:
        """Whether the stock symlink would still lead to the stock content."""
        if file.link is None:
            return False
        target = (self.install.site / path).parent / file.link
        return target.is_file() and target.read_bytes() == file.data
