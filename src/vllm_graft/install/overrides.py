"""Lays one override over a tree in memory, if its stock file is the pinned one."""

from __future__ import annotations

import re
from itertools import count

from vllm_graft.errors import GraftError, Problem, refusal
from vllm_graft.install.lines import split_lines
from vllm_graft.install.moves import holders, missing_target, namesakes
from vllm_graft.install.neighbours import doubts, is_neighbour
from vllm_graft.install.targets import require_patchable
from vllm_graft.install.tree import File, Overlay, Tree, is_folder
from vllm_graft.kit import Override
from vllm_graft.kit.lock import LOCK_FILE, Pins
from vllm_graft.runtime.layout import kept_path

_RUNS_STOCK = re.compile(
    rb"^[ \t]*(from[ \t]+\S*_graft\b.*\brun_stock\b|[\w.]*\brun_stock\()", re.MULTILINE
)
_IMPORTS_RUN_STOCK = re.compile(
    rb"^([ \t]*from[ \t]+)vllm(\._graft[ \t]+import[ \t]+run_stock[ \t]*(#|\r?$))", re.MULTILINE
)


class Unpinned(GraftError):
    """No pin in an override's kit has the hash of the file that it replaces."""


def extends_stock(override: Override) -> bool:
    """Whether an override runs the stock module, as opposed to being a whole file."""
    return override.target.endswith(".py") and _RUNS_STOCK.search(override.content) is not None


def replaced_file(stock: Tree, override: Override, pins: Pins) -> File | None:
    """The stock file that an override replaces, or None if it adds a new one."""
    require_patchable(override.target)
    top = override.target.partition("/")[0]
    if top != "vllm" and not is_neighbour(stock, top):
        raise refusal(
            f"{top} is neither vllm nor a package that is installed beside it",
            f"install {top} there, or move the override to its path under vllm/, "
            "then run `graft pin`",
        )
    file = stock.read(override.target)
    # A pin shows that the override was written to replace something.
    pinned = any(
        path == override.target and override.release in (None, pinned_release)
        for pinned_release, path in pins
    )
    if file is None and (pinned or extends_stock(override)):
        raise missing_target(stock, override.target, split_lines(override.content))
    # Without vllm/ in its path, only a folder of the package shows where a new file belongs.
    folder = override.target.rpartition("/")[0]
    if file is None and override.is_loose and (folder == "vllm" or not is_folder(stock, folder)):
        lines = split_lines(override.content)
        likely = holders(stock, override.target, lines) or namesakes(stock, override.target)
        guess = f"; it may be meant for {' or '.join(likely[:3])}" if likely else ""
        written = override.target.removeprefix("vllm/")
        if "/" in written:
            guess += f"; and no package {written.partition('/')[0]} is installed beside vLLM"
        else:
            guess += "; and a kit cannot add a file to the top of site-packages"
        raise refusal(
            f"it is read as an override of {override.target}, which this release lacks{guess}",
            "move it to its path under vllm/ or out of the kit, then run `graft pin`",
        )
    return file


def new_file_notes(stock: Tree, override: Override) -> list[str]:
    """An override at a path that upstream has left would add a module that nothing imports."""
    twins = holders(stock, override.target, split_lines(override.content), within=None)
    return [f"it adds a file much like {twin}: was it meant to replace that?" for twin in twins[:1]]


def pins_by_path(pins: Pins) -> dict[str, Pins]:
    """Each file's own pins, so that no override has to go through those of all the others."""
    grouped: dict[str, Pins] = {}
    for key, sha256 in pins.items():
        grouped.setdefault(key[1], {})[key] = sha256
    return grouped


def lay_override(tree: Overlay, override: Override, release: str, pins: Pins) -> list[str]:
    """Change `tree`, and return notes for the user.

    An extending override goes on top of what earlier kits have made of the file.
    """
    path = override.target
    current = replaced_file(tree, override, pins)
    notes = doubts(tree, path) if override.is_loose else []
    if current is None:
        tree.changed[path] = File(override.content)
        return notes + new_file_notes(tree.stock, override)
    source = tree.read(kept_path(path)) or current
    _require_pinned(override, release, pins, tree.stock.read(path) or source, source)
    tree.changed[path] = File(_as_installed(override), current.mode)
    if extends_stock(override):
        _require_extensible(tree, path)
        places = (kept_path(path, depth) for depth in count())
        kept = next(place for place in places if not tree.read(place))
        tree.changed[kept] = File(current.data, current.mode)
    return notes


def _as_installed(override: Override) -> bytes:
    """A neighbour gets `run_stock` from a copy of its own, since it may be imported before vLLM."""
    top = override.target.partition("/")[0].encode()
    return _IMPORTS_RUN_STOCK.sub(rb"\g<1>" + top + rb"\g<2>", override.content)


def _require_extensible(tree: Tree, path: str) -> None:
    """Transformers finds a model's classes in the text of each file in its folder."""
    package = tree.read(f"{path.rpartition('/')[0]}/__init__.py")
    if package and path.count("/") > 1 and b" define_import_structure(_file)" in package.data:
        raise refusal(
            "its package reads its modules as text, so an override would hide what they define",
            "make this change a diff, then run `graft apply`",
            file=path,
        )


def _require_pinned(
    override: Override, release: str, pins: Pins, stock: File, source: File
) -> None:
    """The hash decides: a pin holds on every build that has the same file."""
    path = override.target
    known = {pinned: sha256 for (pinned, file), sha256 in pins.items() if file == path}
    if stock.sha256 in known.values() or source.sha256 in known.values():
        return
    if release not in known:
        others = f", where it is not as on {', '.join(known)}" if known else ""
        fault = f"{LOCK_FILE} has no pin for this file on vLLM {release}{others}"
        hint = "check that the override suits it, then run `graft pin`"
        raise Unpinned(Problem(fault, hint, file=path))
    if stock.data != override.content:
        hashes = f"{known[release][:12]}, now {stock.sha256[:12]}"
        fault = f"the stock file has changed since it was pinned ({hashes})"
        hint = "bring the override up to date with it, then run `graft pin`"
        raise Unpinned(Problem(fault, hint, file=path))
