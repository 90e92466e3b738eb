"""The accelerators that a build can be for, read from targets.json.

As a command, it prints a target's CUDA architecture, or nothing for a target without kernels.
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Target:
    arch: str | None
    """What nvcc compiles our kernels for. None: the target gets the kit's fixes and no kernels."""
    absent: list[str]
    """Optional packages that this target's vLLM does not have."""


TARGETS = {
    name: Target(**fields)
    for name, fields in json.loads(Path(__file__).with_name("targets.json").read_bytes()).items()
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    name = parser.parse_args().target
    if name not in TARGETS:
        parser.exit(2, f"error: unknown target {name!r}; choose from {', '.join(TARGETS)}\n")
    print(TARGETS[name].arch or "")


if __name__ == "__main__":
    main()
