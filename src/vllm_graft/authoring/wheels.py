"""Wheels as trees: vLLM's, and those of the packages that it requires. Nothing is unpacked."""

from __future__ import annotations

import re
import zipfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

from vllm_graft.authoring.index import Announce, required_wheel
from vllm_graft.errors import GraftError, Problem, UsageError, refusal
from vllm_graft.install.tree import File, FolderIndex, Tree
from vllm_graft.kit.releases import is_release, release_of

Elsewhere = Callable[[str], Tree | None]
"""Gives a tree that holds this package, if there is one."""

_METADATA = re.compile(r"vllm-([^/]+)\.dist-info/METADATA")
# Not an address, and not for an extra. Other markers are for machines, which a wheel need not suit.
_REQUIREMENT = re.compile(
    r"^Requires-Dist: *(\w[\w.-]*)(?:\[.*?\])? *\(?([<>=!~][\w.*+<>=!~, ]*)?\)?"
    r" *(?:;(?!.*extra).*)?\r?$",
    re.MULTILINE,
)
# As in flashinfer-python, apache-tvm-ffi and pyyaml.
_AFFIX = re.compile(r"^(apache_|python_|py)|_python$")
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError)


class Archive:
    """Any wheel."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._archive = zipfile.ZipFile(path)
        except _DAMAGE as error:
            raise self._damaged(error) from None
        names = self._archive.namelist()
        self._names = dict.fromkeys(n for n in names if not {"", ".."} & {*n.split("/")})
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


class Wheel(Archive):
    """vLLM's wheel. `requirements` are as pip takes them, by the name that imports each."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        found = next(filter(None, map(_METADATA.fullmatch, self._names)), None)
        if not found or not is_release(release_of(found[1])):
            hint = "pass a release, or a file such as vllm-0.35.0-cp38-abi3-linux_x86_64.whl"
            raise UsageError(Problem(f"{path} is not a wheel of vLLM", hint))
        self.release = release_of(found[1])
        metadata = (self.read(found[0]) or File(b"")).data.decode(errors="replace")
        self.requirements: dict[str, str] = {}
        for name, versions in _REQUIREMENT.findall(metadata):
            plain = re.sub(r"[-.]", "_", name.lower())
            for package in (plain, _AFFIX.sub("", plain)):
                self.requirements.setdefault(package, name + versions.replace(" ", ""))


class WithNeighbours:
    """vLLM's wheel, and beside it each package that it requires, downloaded when first read."""

    def __init__(self, wheel: Wheel, announce: Announce, elsewhere: Elsewhere | None) -> None:
        self._wheel, self._announce, self._elsewhere = wheel, announce, elsewhere
        self._trees: dict[str, Tree | None] = {"vllm": wheel}

    def read(self, path: str) -> File | None:
        tree = self._tree_of(path)
        return tree.read(path) if tree else None

    def paths(self, folder: str = "vllm") -> Iterable[str]:
        tree = self._tree_of(folder)
        return tree.paths(folder) if tree else ()

    def _tree_of(self, path: str) -> Tree | None:
        package = path.partition("/")[0]
        if package not in self._trees:
            if requirement := self._wheel.requirements.get(package.lower()):
                self._trees[package] = Archive(required_wheel(requirement, self._announce))
            else:
                self._trees[package] = self._elsewhere(package) if self._elsewhere else None
        return self._trees[package]
