"""Edits a wheel's RECORD so that it stays true, in a way that can be undone byte for byte."""

from __future__ import annotations

import base64
import csv
import hashlib
import io
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from vllm_graft.install.bytecode import source_of
from vllm_graft.kit.text import encode

Displaced = Sequence[tuple[int, str]]
"""Rows taken out of a RECORD, each with the index that it had."""

_HASH_FIELD = re.compile(r",sha256=([\w-]{43})[=,]", re.ASCII)


class Record:
    """The rows of a RECORD, each exactly as its installer wrote it."""

    def __init__(self, rows: Iterable[str]) -> None:
        self._rows = list(rows)
        self._paths = [_quoted_path(r) if r[0] == '"' else r.partition(",")[0] for r in self._rows]
        self._by_path = dict(zip(self._paths, self._rows, strict=True))

    @classmethod
    def parse(cls, data: bytes) -> Record:
        return cls(io.StringIO(data.decode("utf-8", "surrogateescape"), newline=""))

    def __bytes__(self) -> bytes:
        return encode("".join(self._rows))

    def __contains__(self, path: str) -> bool:
        return path in self._by_path

    def paths(self) -> list[str]:
        return list(self._by_path)

    def bytecode_of(self, sources: Collection[str]) -> list[str]:
        folders = {source.rpartition("/")[0] for source in sources}
        folders |= {f"{folder}/__pycache__" for folder in folders}
        near = (p for p in self._paths if p.endswith(".pyc") and p.rpartition("/")[0] in folders)
        return [path for path in near if source_of(path) in sources]

    def sha256_of(self, path: str) -> str | None:
        field = _HASH_FIELD.search(self._by_path.get(path, ""))
        return base64.urlsafe_b64decode(f"{field[1]}=").hex() if field else None

    def vouches_for(self, path: str, data: bytes) -> bool:
        return _hash_field(data) in self._by_path.get(path, "")

    def contradicts(self, path: str, data: bytes) -> bool:
        return self.sha256_of(path) is not None and not self.vouches_for(path, data)

    def rows_of(self, paths: Collection[str]) -> Displaced:
        return [
            (index, self._rows[index]) for index, path in enumerate(self._paths) if path in paths
        ]

    def with_files(self, files: Mapping[str, bytes | None]) -> bytes:
        """With these files' rows made true, at the top. None is a file that is gone."""
        ours = [(p, _hash_field(data), len(data)) for p, data in files.items() if data is not None]
        return self._format(sorted(ours)) + encode("".join(self._without(files)))

    def with_unhashed(self, paths: Iterable[str]) -> bytes:
        """With a row, that vouches for no content, for each path that has none."""
        return self._format((path, "", "") for path in paths if path not in self) + bytes(self)

    def restored(self, ours: Collection[str], displaced: Displaced) -> Record:
        """Undo `with_files`. Rows that others have added since are kept."""
        rows = self._without(ours)
        for index, row in displaced:
            rows.insert(index, row)
        return Record(rows)

    def _without(self, paths: Collection[str]) -> list[str]:
        return [row for path, row in zip(self._paths, self._rows, strict=True) if path not in paths]

    def _format(self, rows: Iterable[Sequence[object]]) -> bytes:
        uses_crlf = bool(self._rows) and self._rows[0].endswith("\r\n")
        text = io.StringIO()
        csv.writer(text, lineterminator="\r\n" if uses_crlf else "\n").writerows(rows)
        return encode(text.getvalue())


def _quoted_path(row: str) -> str:
    return next(csv.reader([row]))[0]


def _hash_field(data: bytes) -> str:
    return "sha256=" + base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
