"""The one digest that names a kit, or a stack of them, on a release."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from vllm_graft.kit.model import Change, Kit, Override
from vllm_graft.kit.reader import PACKAGE_DIR
from vllm_graft.kit.releases import release_of
from vllm_graft.kit.stack import Stack, as_stack, read_stack
from vllm_graft.kit.text import decode, encode
from vllm_graft.runtime.sources import source_hashes

_RUNTIME = "vllm_graft/runtime/"
# Our package, or `vllm._graft` for anything but running the stock module.
_REACHES_KERNELS = re.compile(r"(\b|vllm)_graft\b(?! +import +run_stock[ \t]*(#|\r?$))", re.M)


def kit_digest(kit_dir: Path | Sequence[Path | str], release: str) -> str:
    """The digest that `graft apply` would give these kits on `release`. Needs no install."""
    folders = [kit_dir] if isinstance(kit_dir, Path | str) else kit_dir
    return digest_of(read_stack(folders), release_of(release))


def digest_of(kit: Kit | Stack, release: str, package_dir: Path = PACKAGE_DIR) -> str:
    """Hash the release, its changes in order, and our sources that run in vLLM's processes."""
    return digest_with(kit, release, source_hashes(package_dir))


def digest_with(kit: Kit | Stack, release: str, sources: Mapping[str, str]) -> str:
    """The same, for a caller that has the hashes of our sources.

    Our adapters and kernels count only if a change may load them.
    """
    if not any(_uses_kernels(change) for _, change in as_stack(kit).changes_for(release)):
        sources = {path: sha256 for path, sha256 in sources.items() if path.startswith(_RUNTIME)}
    parts = [("release", hashlib.sha256(encode(release)).hexdigest())]
    for depth, layer in enumerate(as_stack(kit).layers):
        parts += [("/" * depth + c.name, c.sha256) for c in layer.kit.changes_for(release)]
    digest = hashlib.sha256()
    for name, sha256 in (*parts, *sources.items()):
        digest.update(encode(name) + b"\0" + bytes.fromhex(sha256))
    return f"sha256:{digest.hexdigest()}"


def _uses_kernels(change: Change) -> bool:
    if isinstance(change, Override) and not change.target.endswith(".py"):
        return False
    text = decode(change.content)
    return "_graft" in text and _REACHES_KERNELS.search(text) is not None
