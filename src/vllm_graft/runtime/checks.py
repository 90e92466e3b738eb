"""Checks that what this process has loaded, or is about to, is its kit's."""

import importlib.util
import os
import sys
from pathlib import Path

from .identity import SITE, installed_kit, run_graft, verify_tree
from .refusal import refuse
from .sources import name_differences, source_hashes


def check_process(who: str) -> None:
    """Reads the tree afresh: a forked process has only its parent's word for it."""
    kit, now = installed_kit(), verify_tree(SITE, who)
    if now.digest != kit.digest:
        files = name_differences(kit.files | kit.sources, now.files | now.sources)
        reason = f"another kit was applied after vLLM was imported, changing {files or 'no file'}"
        refuse(reason, "Start the program again", who)
    for name, path in kit.modules.items():
        if (module := sys.modules.get(name)) is None:
            continue
        origin = getattr(getattr(module, "__spec__", None), "origin", None)
        if not (isinstance(origin, str) and _is_same_file(origin, SITE / path)):
            reason = f"it has loaded {origin or 'a made-up module'} in place of the kit's {path}"
            refuse(reason, "Remove the plugin or the path entry that replaces it", who)
    if "vllm_graft.adapters" in sys.modules or "vllm_graft.kernels" in sys.modules:
        check_package(who)


def check_package(who: str | None = None) -> None:
    """Refuses adapters and kernels other than those that the digest covers."""
    spec = importlib.util.find_spec("vllm_graft")
    package = Path(spec.origin).parent if spec and spec.origin else None
    if package and (files := name_differences(installed_kit().sources, source_hashes(package))):
        refuse(
            f"the vllm-graft package in {package.parent} is not the one that applied the kit: "
            f"it differs in {files}",
            f"{run_graft('apply', SITE)} with that package",
            who,
        )


def _is_same_file(origin: str, expected: Path) -> bool:
    return os.path.realpath(origin) == os.path.realpath(expected)
