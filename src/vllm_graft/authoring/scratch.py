"""A stock copy of an install, to patch and run in the install's place."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vllm_graft.install import Install, install_at, revert
from vllm_graft.install.operations import Warn, reading
from vllm_graft.install.plan import plan_stack
from vllm_graft.kit import Stack

# Nine tenths of a wheel are a few binaries. The rest is copied, so that no write reaches it.
_LINK_ABOVE_BYTES = 4 << 20


@contextmanager
def stock_copy(install: Install, warn: Warn, stack: Stack | None = None) -> Iterator[Install]:
    """The install without its kit, in a temporary folder. The install itself is only read.

    It has the neighbours that are patched now, and those that `stack` would change.
    """
    with tempfile.TemporaryDirectory(prefix="graft-") as folder:
        site = Path(folder)
        with reading(install, warn) as snapshot:
            planned = plan_stack(stack, snapshot, install.release).files if stack else {}
            tops = {path.partition("/")[0] for path in (*snapshot.managed, *planned)} - {"vllm"}
            owners = (package for top in tops for package in snapshot.neighbours.sharing(top))
            patterns = {"vllm-*.dist-info", *(package.home.partition("/")[0] for package in owners)}
            patterns |= {top + suffix for top in ("vllm", *tops) for suffix in ("", ".libs")}
            for source in (found for pattern in patterns for found in install.site.glob(pattern)):
                _copy_folder(source, site / source.name)
        copy = install_at(site)
        revert(copy, lambda _: None, force=True)
        yield copy


def _copy_folder(source: Path, target: Path) -> None:
    target.mkdir()  # Not with the source's mode: the install may be read-only.
    for entry in os.scandir(source):
        if entry.is_dir():
            _copy_folder(Path(entry), target / entry.name)
        elif entry.is_file() and entry.stat().st_size <= _LINK_ABOVE_BYTES:
            shutil.copy2(entry, target / entry.name)  # With its time, so its bytecode holds.
        else:
            (target / entry.name).symlink_to(entry)
