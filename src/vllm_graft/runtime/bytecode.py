"""Compressed bytecode, for images whose packages were installed without any.

An entry is named by its source's content and the interpreter, so it cannot be stale. The image
build imports this file without the rest of its package.
"""

import _imp
import hashlib
import marshal
import os
import sys
import zlib
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER
from pathlib import Path
from types import CodeType
from typing import Any

PART = "bytecode"


def store(cache: Path, source_file: Path) -> int:
    """Returns the size of the entry."""
    source = source_file.read_bytes()
    entry = _entry(cache, source)
    if not entry.exists():
        code = compile(source, source_file, "exec", dont_inherit=True, optimize=0)
        entry.parent.mkdir(exist_ok=True)
        partial = entry.with_suffix(f".{os.getpid()}")
        partial.write_bytes(zlib.compress(marshal.dumps(code), 9))
        partial.replace(entry)
    return entry.stat().st_size


def read_from(caches: Sequence[Path]) -> None:
    """From now on, Python looks in these caches before it compiles a module that has no .pyc."""
    holding = [cache for cache in caches if (cache / PART).is_dir()]
    if not holding or sys.flags.optimize:
        return
    stock: Any = SourceFileLoader.source_to_code

    def source_to_code(loader: Any, source: Any, path: Any, *args: Any, **options: Any) -> Any:
        plain = isinstance(source, bytes) and isinstance(path, str) and not options
        stored = _load(holding, source, path) if plain else None
        return stored or stock(loader, source, path, *args, **options)

    SourceFileLoader.source_to_code = source_to_code  # type: ignore[assignment, method-assign]


def _load(caches: Sequence[Path], source: bytes, path: str) -> CodeType | None:
    for cache in caches:
        try:
            code: CodeType = marshal.loads(zlib.decompress(_entry(cache, source).read_bytes()))
        except (OSError, zlib.error):
            continue
        _imp._fix_co_filename(code, path)  # type: ignore[attr-defined]
        return code
    return None


def _entry(cache: Path, source: bytes) -> Path:
    return cache / PART / hashlib.sha256(MAGIC_NUMBER + source).hexdigest()[:32]
