"""The order of vLLM's releases."""

import re


def release_order(release: str) -> list[int]:
    """A sort key that puts 0.9.0 before 0.10.0."""
    return [int(number) for number in re.findall(r"\d+", release)]
