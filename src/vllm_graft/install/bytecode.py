"""Maps between sources and their bytecode, for any interpreter and optimisation level."""

import re
from pathlib import Path

_CACHED = re.compile(r"(.*)/__pycache__/(.+?)\.[^./]+(?:\.opt-\d)?\.pyc")


def source_of(path: str) -> str | None:
    """The source that `path` was compiled from, or None if it is not bytecode."""
    if cached := _CACHED.fullmatch(path):
        return f"{cached[1]}/{cached[2]}.py"
    return path.removesuffix("c") if path.endswith(".pyc") else None


def bytecode_on_disk(site: Path, source: str) -> list[str]:
    if not source.endswith(".py"):
        return []
    folder = source.rpartition("/")[0]
    cached = (f"{folder}/__pycache__/{p.name}" for p in (site / folder).glob("__pycache__/*.pyc"))
    legacy = [f"{source}c"] if (site / f"{source}c").exists() else []
    return sorted(path for path in cached if source_of(path) == source) + legacy
