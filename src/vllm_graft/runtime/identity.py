"""Which kit this tree holds, checked against the files themselves."""

import functools
import hashlib
import json
import shlex
from dataclasses import dataclass
from pathlib import Path

from .layout import JOURNAL_FILE, STATE_FILE, STATE_FORMAT


class BrokenInstallError(RuntimeError):
    """The tree is not a whole kit. Not an ImportError, which callers take for "no vLLM"."""


@dataclass(frozen=True)
class Identity:
    digest: str
    release: str
    changes: tuple[str, ...]


@functools.cache
def installed_kit() -> Identity:
    """The kit in the tree that this module was imported from, as `vllm._graft.identity`."""
    return verify_tree(Path(__file__).absolute().parents[2])


def verify_tree(site: Path) -> Identity:
    """Name the kit under `site`, or raise if the tree is not what `graft apply` left."""

    def broken(reason: str, command: str) -> BrokenInstallError:
        return BrokenInstallError(
            f"vllm-graft: vLLM will not start, because {reason}. "
            f"Run `graft {command} --site {shlex.quote(str(site))}`."
        )

    if (site / JOURNAL_FILE).exists():
        raise broken("its kit is half applied: graft was interrupted or is still running", "apply")
    try:
        state = json.loads((site / STATE_FILE).read_bytes())
        if state["format"] != STATE_FORMAT:
            raise ValueError(f"format {state['format']}")
        expected = {path: entry["applied"] for path, entry in state["files"].items()}
        names = tuple(change["name"] for change in state["changes"])
        identity = Identity(state["digest"], state["release"], names)
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise broken(f"{STATE_FILE} cannot be read ({error})", "status") from None
    for path, applied in expected.items():
        if not path.endswith(".pyc") and _sha256(site / path) != applied:
            raise broken(f"{path} has changed since the kit was applied", "status")
    return identity


def _sha256(path: Path) -> str | None:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except FileNotFoundError:
        return None
