"""Names of vLLM releases."""

import re

from vllm_graft.runtime.releases import release_order

__all__ = ["is_release", "release_of", "release_order"]

_RELEASE = re.compile(r"\d+(\.\d+)+((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?", re.ASCII)
_LONGEST = 64


def is_release(name: str) -> bool:
    return len(name) <= _LONGEST and _RELEASE.fullmatch(name) is not None


def release_of(version: str) -> str:
    """The release that a version counts as: `0.22.1+corex` is `0.22.1`."""
    return version.partition("+")[0]
