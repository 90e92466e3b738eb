"""The one digest that names a kit on a release."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from vllm_graft.kit.model import Kit
from vllm_graft.kit.reader import PACKAGE_DIR, read_kit
from vllm_graft.kit.releases import release_of
from vllm_graft.kit.text import encode
from vllm_graft.runtime.sources import source_hashes


def kit_digest(kit_dir: Path, release: str) -> str:
    """The digest that `graft apply` would give this kit on `release`. Needs no install."""
    return digest_of(read_kit(kit_dir), release_of(release))


def digest_of(kit: Kit, release: str, package_dir: Path = PACKAGE_DIR) -> str:
    """Hash the release, its changes in order, and our sources that run in vLLM's processes."""
    return digest_with(kit, release, source_hashes(package_dir))


def digest_with(kit: Kit, release: str, sources: Mapping[str, str]) -> str:
    """The same, for a caller that has the hashes of our sources."""
    parts = {"release": hashlib.sha256(encode(release)).hexdigest()}
    parts |= {change.name: change.sha256 for change in kit.changes_for(release)}
    parts |= sources
    digest = hashlib.sha256()
    for name, sha256 in parts.items():
        digest.update(encode(name) + b"\0" + bytes.fromhex(sha256))
    return f"sha256:{digest.hexdigest()}"
