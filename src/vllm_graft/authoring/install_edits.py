"""Finds what someone has edited in an install, and makes it part of what graft manages."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from vllm_graft.authoring.stock import InstalledStock, Release
from vllm_graft.authoring.working_files import is_litter
from vllm_graft.errors import refusal
from vllm_graft.install import Install, transaction
from vllm_graft.install.operations import Warn, lock, take_snapshot
from vllm_graft.install.snapshot import Snapshot
from vllm_graft.install.tree import File

# Most of a wheel's bytes, and nothing that a diff could hold.
_COMPILED = (".so", ".cubin", ".a")


class EditedInstall(Snapshot):
    """Reads as the stock tree even where a file that graft does not manage has been edited.

    `apply` takes such a file as stock, and so could never revert it.
    """

    def __init__(self, install: Install, wheel: Release) -> None:
        super().__init__(install)
        self._stock = InstalledStock(take_snapshot(install), wheel)
        self.adopted: Collection[str] = ()

    def read(self, path: str) -> File | None:
        return self._stock.read(path) if path in self.adopted else super().read(path)

    def edits(self, within: Collection[str] = ()) -> list[str]:
        """Every path that is neither as the wheel shipped it nor as `apply` wrote it.

        Of the packages beside vLLM, those that are patched or that `within` names are searched.
        """
        paths = {*self.managed}
        for top in {path.partition("/")[0] for path in ("vllm", *self.managed, *within)}:
            owners = [self.vllm] if top == "vllm" else self.neighbours.sharing(top)
            recorded = (path for owner in owners for path in owner.stock_record.paths())
            paths.update(self.disk.paths(top) if owners else ())
            paths.update(path for path in recorded if path.startswith(f"{top}/"))
        paths -= self.bookkeeping
        return sorted(path for path in paths if not is_litter(path) and self._is_edited(path))

    def _is_edited(self, path: str) -> bool:
        if path in self.managed:
            return self.condition(path) != "ok"
        if path.endswith(_COMPILED):
            return False
        file, record = self.disk.read(path), self.record_for(path)
        if file is None or path not in record:
            return file is not None or path in record
        return record.contradicts(path, file.data)


@contextmanager
def editing_install(install: Install, wheel: Release, warn: Warn) -> Iterator[EditedInstall]:
    if install.record is None:
        fault = f"the vLLM in {install.site} has no RECORD, which tells edits from stock"
        raise refusal(fault, "in a source tree, run `git diff | graft add - --name NAME`")
    with lock(install, warn, shared=False):
        transaction.recover(install.site, force=False)
        yield EditedInstall(install, wheel)
