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
from pathlib import Path
from typing import NamedTuple

from vllm_graft.errors import refusal
from vllm_graft.install.bytecode import Caches, source_of
from vllm_graft.install.durable import sync
from vllm_graft.install.record import Record
from vllm_graft.install.state import checked_path, require_format
from vllm_graft.install.steps import Step
from vllm_graft.install.tree import Disk, File, sha256_of
from vllm_graft.runtime.layout import JOURNAL_FILE, STATE_FORMAT, TRANSACTION_DIR


class _Entry(NamedTuple):
    """A step in the journal. `sha256` is that of the new content, and None for a deletion.

    `record` is the RECORD of the neighbour that the path belongs to, and None within vLLM.
    """

    number: int
    path: str
    sha256: str | None
    existed: bool
    record: str | None = None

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
        entries = _stage(site, steps)
        for entry in entries[:-1]:
            _take(site, entry)
        # After a power cut, the last rename must not be on disk without the others.
        sync(_folders(site, entries))
        _take(site, entries[-1])
    except BaseException:
        # If this fails too, the journal stays and the next run finishes the job.
        with suppress(OSError):
            recover(site, force=True)
        raise
    sync(_folders(site, entries[-1:]))
    _close(site, entries)


def recover(site: Path, *, force: bool) -> None:
    """Close any open transaction. Without `force`, refuse to roll back over a later hand edit."""
    if is_interrupted(site):
        entries = _read_journal(site)
        if not entries[-1].was_taken(site):
            reinstalled = _reinstalled_files(site, entries[0]) | _reinstalled_beside(site, entries)
            caches = Caches(site)
            for entry in reversed(entries):
                if entry.path not in reinstalled:
                    _undo(site, entry, caches, force=force)
        sync(_folders(site, entries))
        _close(site, entries)
    elif (site / TRANSACTION_DIR).exists():
        shutil.rmtree(site / TRANSACTION_DIR)


def _close(site: Path, entries: Sequence[_Entry]) -> None:
    """Emptied folders go only now, so that a rollback needs no space to make them again."""
    _prune(site, entries)
    (site / JOURNAL_FILE).unlink()
    shutil.rmtree(site / TRANSACTION_DIR)


def _folders(site: Path, entries: Sequence[_Entry]) -> list[Path]:
    names = {entry.path.rpartition("/")[0] for entry in entries}
    return [site / name for name in sorted(names, reverse=True)]


def _reinstalled_files(site: Path, first: _Entry) -> set[str]:
    """What an installer has overwritten since the crash. A rollback must leave that alone."""
    if not (first.path.endswith(".dist-info/RECORD") and first.was_taken(site)):
        return set()
    records = [Record.parse(path.read_bytes()) for path in site.glob("vllm-*.dist-info/RECORD")]
    theirs = [record for record in records if JOURNAL_FILE not in record]
    return {path for record in theirs for path in (first.path, *record.paths())}


def _reinstalled_beside(site: Path, entries: Sequence[_Entry]) -> set[str]:
    """The same among the neighbours. One's RECORD is then none of those that the run knew."""
    paths: set[str] = set()
    for record in {entry.record for entry in entries if entry.record}:
        own = [entry for entry in entries if entry.record == record]
        writes = [entry for entry in own if entry.path == record]
        first, found = writes[0], _content(site / record)
        known = {entry.sha256 for entry in writes} | {_content(first.backup(site))}
        is_open = first.was_taken(site) and os.path.lexists(first.backup(site))
        if is_open and found not in known:
            # What the run added is still its own to take back, unless the new wheel has it too.
            name = record.partition("-")[0]
            rows = b"".join(path.read_bytes() for path in site.glob(f"{name}-*.dist-info/RECORD"))
            paths |= {*Record.parse(rows).paths(), *(entry.path for entry in own if entry.existed)}
    return paths


def _content(path: Path) -> str | None:
    return File(path.read_bytes()).sha256 if path.is_file() else None


def _stage(site: Path, steps: Sequence[Step]) -> list[_Entry]:
    _make_folder(site / TRANSACTION_DIR)
    entries, written = [], []
    present: dict[str, bool] = {}
    for number, step in enumerate(steps):
        target = site / step.path
        existed = present.get(step.path, os.path.lexists(target))
        entry = _Entry(number, step.path, sha256_of(step.file), existed, step.record)
        if step.file:
            _write(entry.staged(site), step.file, replacing=target)
            written += [entry.staged(site)] if step.file.link is None else []
            if existed and not _linked(target, entry.backup(site)):
                shutil.copy2(target, entry.backup(site), follow_symlinks=False)
                written.append(entry.backup(site))
        present[step.path] = step.file is not None
        entries.append(entry)
    journal = {"format": STATE_FORMAT, "steps": [entry._asdict() for entry in entries]}
    draft = site / f"{JOURNAL_FILE}.new"
    _write(draft, File(json.dumps(journal).encode()), replacing=draft)
    sync([*written, draft, draft.parent])
    draft.replace(site / JOURNAL_FILE)
    sync([draft.parent, site / "vllm"])
    return entries


def _take(site: Path, entry: _Entry) -> None:
    target = site / entry.path
    if entry.sha256 is None:
        target.replace(entry.backup(site))
    else:
        _make_folder(target.parent)
        entry.staged(site).replace(target)


def _undo(site: Path, entry: _Entry, caches: Caches, *, force: bool) -> None:
    """Take back one step. Safe to repeat, since a rollback can be interrupted too."""
    target, backup = site / entry.path, entry.backup(site)
    if not entry.was_taken(site) or (entry.existed and not os.path.lexists(backup)):
        return
    is_source = source_of(entry.path) is None
    found = sha256_of(Disk(site).read(entry.path)) if is_source and not force else None
    if found not in (entry.sha256, None) and found != _content(backup):
        raise refusal(
            "edited after a run of graft was interrupted, and recovery would discard the edit",
            "save the edit elsewhere, then run `graft apply --force`",
            file=entry.path,
        )
    for cached in caches.of(entry.path):
        (site / cached).unlink(missing_ok=True)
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
        entries = [_Entry(**step) for step in journal["steps"]]
        if not entries:
            raise ValueError
        for entry in entries:
            checked_path(entry.path, is_neighbours=entry.record is not None)
        if not {entry.record for entry in entries} <= {None, *(entry.path for entry in entries)}:
            raise ValueError
        return entries
    except (ValueError, LookupError, TypeError, RecursionError):
        hint = f"delete {site / TRANSACTION_DIR}, reinstall vLLM, then run `graft apply`"
        raise refusal("this file is damaged", hint, file=JOURNAL_FILE) from None


def _write(path: Path, file: File, *, replacing: Path) -> None:
    if file.link is not None:
        path.symlink_to(file.link)
        return
    with path.open("xb") as stream:
        stream.write(file.data)
    _inherit_owner(path)
    path.chmod(file.mode)
    if file.mtime_ns is not None:
        os.utime(path, ns=(file.mtime_ns, file.mtime_ns))
    elif replacing != path and replacing.exists():
        # Bytecode under PYTHONPYCACHEPREFIX is out of our reach, and goes by the whole second.
        previous = int(replacing.stat().st_mtime)
        if 0 <= previous - int(path.stat().st_mtime) < 60:
            os.utime(path, (previous + 1, previous + 1))


def _linked(path: Path, link: Path) -> bool:
    """Make a hard link, if the file system and the file's owner allow one."""
    try:
        os.link(path, link, follow_symlinks=False)
    except OSError:
        return False
    return True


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


def _prune(site: Path, entries: Sequence[_Entry]) -> None:
    """Remove folders with nothing left but bytecode, which would import as empty packages."""
    names: set[str] = set()
    for entry in entries:
        name = entry.path
        while (name := name.rpartition("/")[0]) and name not in names:
            names.add(name)
    for folder in (site / name for name in sorted(names, reverse=True)):
        if folder.is_dir() and set(os.listdir(folder)) <= {"__pycache__"}:
            shutil.rmtree(folder)
