"""Tells a person's edits in a tree from what tools leave there."""

_LITTER = ("~", ".orig", ".rej", ".bak", ".pyc", ".swp", "#")


def is_litter(path: str) -> bool:
    hidden = any(part.startswith(".") or part == "__pycache__" for part in path.split("/"))
    return hidden or path.endswith(_LITTER)
