"""The one list of what editors, tools and Python leave in a folder, in a kit or in an install."""

_SUFFIXES = ("~", ".orig", ".rej", ".bak", ".pyc", ".swp", "#", ":Zone.Identifier")
_NAMES = ("__pycache__", "__MACOSX", "Thumbs.db", "desktop.ini")


def is_litter(path: str) -> bool:
    """Whether a file is hidden or left behind, or lies in a folder that is."""
    return any(part.startswith(".") or is_leftover(part) for part in path.split("/"))


def is_leftover(name: str) -> bool:
    """Whether a file is a backup or the like. One that is only hidden is not."""
    return name.endswith(_SUFFIXES) or name.rpartition("/")[2] in _NAMES
