"""Which kit this tree holds, checked against the files themselves."""

import functools
import hashlib
import json
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from .layout import JOURNAL_FILE, READABLE_FORMATS, STATE_FILE, module_name
from .refusal import refuse

SITE = Path(__file__).absolute().parents[2]
"""The folder that holds `vllm/`, when this module is imported as `vllm._graft.identity`."""


@dataclass(frozen=True)
class Identity:
    """`files` has each managed file's hash, or None if deleted; `sources`, those of vllm_graft.

    `kits` has the changes again, by the name of the kit that they are from, in the stack's order.
    `neighbours` has the version of each other distribution that the kit changes.
    """

    digest: str
    release: str
    changes: tuple[str, ...]
    files: dict[str, str | None]
    sources: dict[str, str]
    kits: dict[str, list[str]] = field(default_factory=dict)
    neighbours: dict[str, str] = field(default_factory=dict)

    @functools.cached_property
    def modules(self) -> dict[str, str]:
        """The path of each managed file that is a module, by the module's name."""
        present = (path for path, applied in self.files.items() if applied)
        return {name: path for path in present if (name := module_name(path))}


@functools.cache
def installed_kit() -> Identity:
    """The kit that the tree held when this process, or the one that forked it, imported vLLM."""
    return verify_tree(SITE)


def verify_tree(site: Path, who: str | None = None) -> Identity:
    """Name the kit under `site`, or raise if the tree is not what `graft apply` left."""
    if (site / JOURNAL_FILE).exists():
        reason = "its kit is half applied: graft was interrupted or is still running"
        refuse(reason, run_graft("apply", site), who)
    try:
        state = json.loads((site / STATE_FILE).read_bytes())
        if state["format"] not in READABLE_FORMATS:
            raise ValueError(f"format {state['format']}")
        files = {p: f["applied"] for p, f in state["files"].items() if not p.endswith(".pyc")}
        neighbours = state.get("neighbours", ())
        files |= {path: applied for found in neighbours for path, applied in found["files"].items()}
        versions = {found["name"]: found["version"] for found in neighbours}
        names = tuple(change["name"] for change in state["changes"])
        kits: dict[str, list[str]] = {name: [] for name in state.get("kits", [""])}
        for change in state["changes"]:
            kits[change.get("kit", "")].append(change["name"])
        sources = state.get("sources", {})
        kit = Identity(state["digest"], state["release"], names, files, sources, kits, versions)
    except (OSError, ValueError, LookupError, TypeError) as error:
        fault = f"{STATE_FILE} cannot be read ({error})"
    else:
        for path, applied in files.items():
            if _sha256(site / path) != applied:
                refuse_changed(path, site, who)
        return kit
    refuse(fault, run_graft("status", site), who)


def read_verified(path: str) -> bytes:
    """A managed file, if it still is what this process's kit says."""
    content = (SITE / path).read_bytes()
    if hashlib.sha256(content).hexdigest() != installed_kit().files.get(path):
        refuse_changed(path, SITE)
    return content


def refuse_changed(path: str, site: Path, who: str | None = None) -> NoReturn:
    refuse(f"{path} has changed since the kit was applied", run_graft("status", site), who)


def run_graft(command: str, site: Path) -> str:
    return f"Run `graft {command} --site {shlex.quote(str(site))}`"


def _sha256(path: Path) -> str | None:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except FileNotFoundError:
        return None
