"""Installs for tests to patch: a few files laid out as a wheel, or a copy of the real one."""

import base64
import csv
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path

import pytest

from tests.kit.builders import unified, write_files
from vllm_graft import install as engine
from vllm_graft.errors import GraftError
from vllm_graft.kit import read_kit

RELEASE = "1.2.3"
RECORD = f"vllm-{RELEASE}.dist-info/RECORD"

CORE = "".join(f"def step_{n}():\n    return {n}\n\n\n" for n in range(12)) + "LAST = True\n"
FIXED_CORE = CORE.replace("return 5\n", "return 50\n")
FIX = unified("vllm/core.py", CORE, FIXED_CORE)
STOCK = {
    "vllm/__init__.py": '"""A small package."""\n\nfrom vllm import core\n',
    "vllm/core.py": CORE,
    "vllm/envs.py": "environment_variables = {}\n",
    "vllm/config/__init__.py": "",
    "vllm/config/model.py": "class Model:\n    size = 1\n",
    "vllm/lonely/only.py": "ONLY = 1\n",
}
NEIGHBOUR = {
    "flashinfer/__init__.py": "from flashinfer import decode\n",
    "flashinfer/decode.py": CORE,
    "flashinfer/jit/old.py": "OLD = 1\n",
}
NEIGHBOUR_FIX = unified("flashinfer/decode.py", CORE, FIXED_CORE)

_SYMLINK_ABOVE_BYTES = 4 << 20


def write_wheel(
    site: Path, version: str = RELEASE, files: dict[str, str] = STOCK, name: str = "vllm"
) -> Path:
    """Install as an installer does that uninstalls nothing first."""
    info = f"{name}-{version}.dist-info"
    files = files | {f"{info}/METADATA": f"Name: {name}\nVersion: {version}\n"}
    rows = [f"{p},{_record_hash(text.encode())},{len(text.encode())}" for p, text in files.items()]
    record = "\r\n".join([*rows, f"{info}/RECORD,,", ""])
    return write_files(site, files | {f"{info}/RECORD": record})


def write_neighbour(site: Path, version: str = "0.6", files: dict[str, str] = NEIGHBOUR) -> Path:
    return write_wheel(site, version, files, "flashinfer_python")


def uninstall(site: Path, name: str) -> None:
    """As pip does: every file in RECORD, and the dist-info."""
    (info,) = site.glob(f"{name}-*.dist-info")
    for path, *_ in record_rows(site, name):
        (site / path).unlink(missing_ok=True)
    shutil.rmtree(info)
    for folder in sorted(site.rglob("*"), reverse=True):
        if folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()


def copy_real_wheel(site: Path, name: str = "vllm") -> Path:
    """A stock copy of this interpreter's vLLM, or then of a neighbour, to patch. Made of links."""

    def copy(source: str, target: str) -> None:
        # In a container, a hard link copies its source out of the image's layer.
        if os.path.getsize(source) > _SYMLINK_ABOVE_BYTES:
            os.symlink(source, target)
            return
        try:
            os.link(source, target)
        except OSError:
            shutil.copy2(source, target)

    package = Path(importlib.util.find_spec(name).origin).parent
    for folder in (package, *package.parent.glob(f"{name}-*.dist-info")):
        shutil.copytree(folder, site / folder.name, copy_function=copy)
    engine.revert(engine.install_at(site), print)
    return site


def fingerprint(root: Path) -> dict[str, tuple[object, ...]]:
    """Every entry's mode, and its content or the target of its link."""
    entries = {}
    for entry in os.scandir(root):
        content = None
        if entry.is_symlink():
            content = os.readlink(entry)
        elif entry.is_dir():
            entries |= {f"{entry.name}/{p}": v for p, v in fingerprint(Path(entry)).items()}
        else:
            content = hashlib.sha256(Path(entry).read_bytes()).hexdigest()
        entries[entry.name] = (entry.stat(follow_symlinks=False).st_mode, content)
    return entries


def record_rows(site: Path, name: str = "vllm") -> list[list[str]]:
    (record,) = site.glob(f"{name}-*.dist-info/RECORD")
    return list(csv.reader(record.read_text().splitlines()))


def untrue_rows(site: Path, among: Collection[str] | None = None, name: str = "vllm") -> set[str]:
    """The package's files that RECORD lists wrongly, twice, or not at all."""
    rows = [row for row in record_rows(site, name) if not row[0].startswith("../")]
    if among is None:
        tops = site.glob(f"{name.partition('_')[0]}*")
        among = [str(path.relative_to(site)) for top in tops for path in top.rglob("*")]
    else:
        rows = [row for row in rows if row[0] in among]
    files = {path for path in among if (site / path).is_file()}
    untrue = {path for path in files if not path.endswith(".pyc")} - {row[0] for row in rows}
    for path, digest, size in rows:
        data = (site / path).read_bytes() if path in files else None
        files.discard(path)
        if data is None or (digest and (digest, size) != (_record_hash(data), str(len(data)))):
            untrue.add(path)
    return untrue


def run_python(site: Path, code: str, **environment: str) -> subprocess.CompletedProcess[str]:
    """Run `code` with `site` and the standard library alone: no vllm_graft, and no real vLLM."""
    return subprocess.run(
        [sys.executable, "-S", "-c", code],
        env={"PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": "1", **environment},
        cwd=site,
        capture_output=True,
        text=True,
    )


class Bench:
    """A small install and a kit for it."""

    def __init__(self, root: Path) -> None:
        self.site = write_wheel(root / "site")
        self.kit = root / "kit"
        (self.kit / "patches").mkdir(parents=True)
        self.warnings: list[str] = []

    def add(self, files: dict[str, str | bytes]) -> "Bench":
        write_files(self.kit, files)
        return self

    def read(self, path: str) -> str:
        return (self.site / path).read_bytes().decode()

    def apply(self, **options: bool):
        return engine.apply(self._install(), read_kit(self.kit), self.warnings.append, **options)

    def revert(self, **options: bool):
        return engine.revert(self._install(), self.warnings.append, **options)

    def pin(self):
        return engine.pin(self._install(), read_kit(self.kit), self.warnings.append)

    def status(self):
        return engine.status(self._install(), read_kit(self.kit), self.warnings.append)

    def refusal(self, command: str = "apply") -> GraftError:
        """The error from a command that must fail, name a way out, and change nothing."""
        before = fingerprint(self.site)
        with pytest.raises(GraftError) as caught:
            getattr(self, command)()
        assert fingerprint(self.site) == before
        assert all(problem.hint for problem in caught.value.problems)
        return caught.value

    def _install(self) -> engine.Install:
        return engine.install_at(self.site)


def _record_hash(data: bytes) -> str:
    return "sha256=" + base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().strip("=")
