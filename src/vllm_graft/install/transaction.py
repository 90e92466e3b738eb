"""The one place that writes to an install.

New content is staged beside a link to each file that it will replace, so a full disk is met
before anything changes. Then the journal is written and each step is one rename. The last step's
rename commits: after a crash before it everything is rolled back, and after it only tidied up.
"""

from __future__ import annotations

import fcntl
import json
import os
import shutil
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from vllm_graft.errors import refusal
from vllm_graft.install.bytecode import bytecode_on_disk, source_of
from vllm_graft.install.state import require_format
from vllm_graft.install.steps import Step
from vllm_graft.install.tree import Disk, File, sha256_of
from vllm_graft.runtime.layout import JOURNAL_FILE, STATE_FORMAT, TRANSACTION_DIR


@dataclass(frozen=True)
class _Entry:
    """A step in the journal. `sha256` is that of the new content, and None for a deletion."""

    number: int
    path: str
    sha256: str | None
    existed: bool

    def staged(self, site: Path) -> Path:
        return site / TRANSACTION_DIR / f"{self.number}.new"

    def backup(self, site: Path) -> Path:
        return site / TRANSACTION_DIR / f"{self.number}.old"

    def was_taken(self, site: Path) -> bool:
        if self.sha256 is None:
            return os.path.lexists(self.backup(site))
        return not os.path.lexists(self.staged(site))


@contextmanager
def locked(site: Path, *, shared: bool, on_wait: Callable[[], None]) -> Iterator[None]:
    """Hold the install's lock: the package folder itself, so no crash can leave one behind."""
    descriptor = os.open(site / "vllm", os.O_RDONLY)
    mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    try:
        try:
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            on_wait()
            fcntl.flock(descriptor, mode)
        yield
    finally:
        os.close(descriptor)


def is_interrupted(site: Path) -> bool:
    return (site / JOURNAL_FILE).exists()


def commit(site: Path, steps: Sequence[Step]) -> None:
    """Take all the steps or none. The caller holds the lock and has recovered."""
    if not steps:
        return
    try:
        for entry in _stage(site, steps):
            _take(site, entry)
    except BaseException:
        # If this fails too, the journal stays and the next run finishes the job.
        with suppress(OSError):
            recover(site, force=True)
        raise
    recover(site, force=True)


def recover(site: Path, *, force: bool) -> None:
    """Close any open transaction. Without `force`, refuse to roll back over a later hand edit."""
    if is_interrupted(site):
        entries = _read_journal(site)
        if not entries[-1].was_taken(site):
            for entry in reversed(entries):
                _undo(site, entry, force=force)
        for folder in sorted({(site / entry.path).parent for entry in entries}, reverse=True):
            _prune(site, folder)
            _sync(folder)
        (site / JOURNAL_FILE).unlink()
    if (site / TRANSACTION_DIR).exists():
        shutil.rmtree(site / TRANSACTION_DIR)


def _stage(site: Path, steps: Sequence[Step]) -> list[_Entry]:
    _make_folder(site / TRANSACTION_DIR)
    entries = []
    present: dict[str, bool] = {}
    for number, step in enumerate(steps):
        target = site / step.path
        existed = present.get(step.path, os.path.lexists(target))
        entry = _Entry(number, step.path, sha256_of(step.file), existed)
        if step.file:
            _write(entry.staged(site), step.file, replacing=target)
            if existed:
                _back_up(target, entry.backup(site))
        present[step.path] = step.file is not None
        entries.append(entry)
    journal = {"format": STATE_FORMAT, "steps": [asdict(entry) for entry in entries]}
    draft = site / f"{JOURNAL_FILE}.new"
    _write(draft, File(json.dumps(journal).encode()), replacing=draft)
    _sync(draft.parent)
    draft.replace(site / JOURNAL_FILE)
    _sync(draft.parent)
    return entries


def _take(site: Path, entry: _Entry) -> None:
    target = site / entry.path
    if entry.sha256 is None:
        target.replace(entry.backup(site))
    else:
        _make_folder(target.parent)
        entry.staged(site).replace(target)


def _undo(site: Path, entry: _Entry, *, force: bool) -> None:
    """Take back one step. Safe to repeat, since a rollback can be interrupted too."""
    target, backup = site / entry.path, entry.backup(site)
    if not entry.was_taken(site) or (entry.existed and not os.path.lexists(backup)):
        return
    is_source = source_of(entry.path) is None
    if (
        is_source
        and not force
        and sha256_of(Disk(site).read(entry.path)) not in (entry.sha256, None)
    ):
        raise refusal(
            "edited after a run of graft was interrupted, and recovery would discard the edit",
            "save the edit elsewhere, then run the command again with --force",
            file=entry.path,
        )
    for cached in bytecode_on_disk(site, entry.path):
        (site / cached).unlink()
    if entry.existed:
        _make_folder(target.parent)
        backup.replace(target)
    elif entry.sha256 is not None:
        # Back to the staging folder, so that the step reads as not taken.
        with suppress(FileNotFoundError):
            target.replace(entry.staged(site))


def _read_journal(site: Path) -> list[_Entry]:
    try:
        journal = json.loads((site / JOURNAL_FILE).read_bytes())
        require_format(journal["format"], JOURNAL_FILE)
        return [_Entry(**step) for step in journal["steps"]]
    except (ValueError, LookupError, TypeError):
        hint = f"delete {site / TRANSACTION_DIR}, reinstall vLLM, then run `graft apply`"
        raise refusal("this file is damaged", hint, file=JOURNAL_FILE) from None


def _write(path: Path, file: File, *, replacing: Path) -> None:
    if file.link is not None:
        path.symlink_to(file.link)
        return
    with path.open("xb") as stream:
        stream.write(file.data)
        stream.flush()
        os.fsync(stream.fileno())
    _inherit_owner(path)
    path.chmod(file.mode)
    if file.mtime_ns is not None:
        os.utime(path, ns=(file.mtime_ns, file.mtime_ns))
    elif replacing != path and replacing.exists():
        # Bytecode under PYTHONPYCACHEPREFIX is out of our reach, and goes by the whole second.
        previous = int(replacing.stat().st_mtime)
        if 0 <= previous - int(path.stat().st_mtime) < 60:
            os.utime(path, (previous + 1, previous + 1))


def _back_up(path: Path, backup: Path) -> None:
    try:
        os.link(path, backup, follow_symlinks=False)
    except OSError:
        shutil.copy2(path, backup, follow_symlinks=False)


def _make_folder(folder: Path) -> None:
    """Create a folder like its parent, whatever the umask: another user may run the server."""
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir()
        _inherit_owner(folder)
        folder.chmod(stat.S_IMODE(folder.parent.stat().st_mode) | stat.S_IRWXU)


def _inherit_owner(path: Path) -> None:
    """Keep an install that root patches in its owner's hands."""
    if os.geteuid() == 0:
        parent = path.parent.stat()
        with suppress(PermissionError):
            os.chown(path, parent.st_uid, parent.st_gid)


def _prune(site: Path, folder: Path) -> None:
    """Remove folders with nothing left but bytecode, which would import as empty packages."""
    while folder != site:
        if folder.is_dir():
            if any(entry.name != "__pycache__" for entry in folder.iterdir()):
                return
            shutil.rmtree(folder)
        folder = folder.parent


def _sync(folder: Path) -> None:
    # Some file systems cannot sync a folder, and a pruned folder needs none.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
