"""Names of vLLM releases."""

import re

from vllm_graft.runtime.releases import release_order

__all__ = ["is_release", "numbers_of", "precedence", "release_of", "release_order"]

_RELEASE = re.compile(r"\d+(\.\d+)+((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?", re.ASCII)
_PARTS = re.compile(r"([\d.]*\d)?(?:(a|b|rc)(\d+))?(?:\.post(\d+))?(?:\.dev(\d+))?", re.ASCII)
_STAGES = ("dev", "a", "b", "rc", "final")
_LONGEST = 64


def is_release(name: str) -> bool:
    return len(name) <= _LONGEST and _RELEASE.fullmatch(name) is not None


def release_of(version: str) -> str:
    """The release that a version counts as: `0.22.1+corex` is `0.22.1`."""
    return version.partition("+")[0]


def numbers_of(release: str) -> tuple[int, ...]:
    """Its leading numbers, padded so that they compare: `0.36.1rc1` has (0, 36, 1, 0)."""
    numbers = release_order(_parts(release)[0])
    return (*numbers, *[0] * (4 - len(numbers)))


def precedence(release: str) -> tuple[float, ...]:
    """A sort key in pip's order: nightlies, candidates, the release, then its post-releases."""
    _, stage, candidate, post, dev = _parts(release)
    rank = _STAGES.index(stage or ("dev" if dev and not post else "final"))
    return (*numbers_of(release), rank, int(candidate or 0), int(post or -1), float(dev or "inf"))


def _parts(release: str) -> tuple[str, ...]:
    match = _PARTS.match(release)
    assert match
    return match.groups("")
