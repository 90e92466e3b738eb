"""Where a proof runs: wherever the kit applies a change whose header names it."""

import os
from pathlib import Path

from vllm_graft.kit import Kit
from vllm_graft.kit.releases import precedence


class Placement:
    """The other tests of a proof's file in this folder run wherever one of its proofs does."""

    def __init__(self, kit: Kit, release: str):
        self._root, self._release = kit.root, release
        self._releases: dict[str, set[str]] = {}
        for known in kit.releases:
            for proof in (p for change in kit.changes_for(known) for p in change.header.proofs):
                path = proof.partition("::")[0]
                for name in (proof, path) if path.startswith("tests/proofs/") else (proof,):
                    self._releases.setdefault(name, set()).add(known)

    def why_not(self, path: Path, name: str, fixed_upstream: bool = False) -> str | None:
        """`name` is the test's node id without its file."""
        file = os.path.relpath(path, self._root)
        parts = [file, *name.partition("[")[0].split("::")]
        names = [f"{file}::{name}", *("::".join(parts[:n]) for n in range(len(parts), 0, -1))]
        releases = next((self._releases[n] for n in names if n in self._releases), None)
        if releases is None or self._release in releases:
            return None
        if fixed_upstream and precedence(self._release) > max(map(precedence, releases)):
            return None
        return f"its change is for vLLM {', '.join(sorted(releases, key=precedence))}"
