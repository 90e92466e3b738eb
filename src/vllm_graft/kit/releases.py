"""Names of vLLM releases."""

import re

_RELEASE = re.compile(r"\d+(\.\d+)+((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?", re.ASCII)
_LONGEST = 64


def is_release(name: str) -> bool:
    return len(name) <= _LONGEST and _RELEASE.fullmatch(name) is not None


def release_of(version: str) -> str:
    """The release that a version counts as: `0.22.1+corex` is `0.22.1`."""
    return version.partition("+")[0]


def release_order(release: str) -> list[int]:
    """A sort key that puts 0.9.0 before 0.10.0."""
    return [int(number) for number in re.findall(r"\d+", release)]
