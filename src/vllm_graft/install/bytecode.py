"""Maps between sources and their bytecode, for any interpreter and optimisation level."""

import os
import re
from pathlib import Path

_CACHED = re.compile(r"(.*)/__pycache__/(.+?)\.[^./]+(?:\.opt-\d)?\.pyc")


def source_of(path: str) -> str | None:
    """The source that `path` was compiled from, or None if it is not bytecode."""
    if not path.endswith(".pyc"):
        return None
    cached = _CACHED.fullmatch(path)
    return f"{cached[1]}/{cached[2]}.py" if cached else path.removesuffix("c")


def bytecode_on_disk(site: Path, source: str) -> list[str]:
    if not source.endswith(".py"):
        return []
    folder, _, name = source.rpartition("/")
    try:
        names = os.listdir(f"{site}/{folder}/__pycache__")
    except (FileNotFoundError, NotADirectoryError):
        names = []
    cached = (f"{folder}/__pycache__/{n}" for n in names if n.startswith(name.removesuffix("py")))
    legacy = [f"{source}c"] if os.path.exists(f"{site}/{source}c") else []
    return sorted(path for path in cached if source_of(path) == source) + legacy
