"""The accelerators that a build can be for, from targets.json. docker-bake.hcl reads it too."""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

TARGETS_FILE = Path(__file__).with_name("targets.json")


class TargetError(Exception):
    """There is no such target, or its entry is malformed."""


@dataclass(frozen=True)
class Target:
    """A target on one release: the fields of its entry, with that release's laid over them."""

    arch: str
    kernels: bool = False
    """Whether ours are compiled, for `arch`. Without them it still gets the kit's fixes."""
    bakes: bool = True
    """False for a release with kernels and no recipe. A target without kernels bakes nothing."""
    requires: Sequence[str] = ()
    """Packages that the base must have, unless they are declared absent."""
    absent: Sequence[str] = ()
    """Optional packages that the base need not have."""
    base: str = ""
    python: str = "python3"
    """The base's interpreter that runs vLLM."""


def _entries() -> dict[str, dict[str, Any]]:
    try:
        entries = dict(json.loads(TARGETS_FILE.read_text("utf-8-sig"))["targets"])
    except (ValueError, LookupError, TypeError) as error:
        raise TargetError(f'{TARGETS_FILE} is not JSON with a "targets" object: {error}') from None
    for name, entry in entries.items():
        releases = entry.get("releases", {}) if isinstance(entry, dict) else None
        if not isinstance(releases, dict) or {type(r) for r in releases.values()} - {dict}:
            raise TargetError(f"{TARGETS_FILE}: the entry and releases of {name} must be objects")
    return entries


def find_target(name: str, release: str) -> Target:
    """On a release that its entry does not list, a target has its defaults."""
    entries = _entries()
    if name not in entries:
        raise TargetError(f"unknown target {name!r}; choose from {', '.join(entries)}")
    given = dict(entries[name])
    given |= given.pop("releases", {}).get(release, {})
    kinds = {"kernels": bool, "bakes": bool, "requires": list, "absent": list}
    known = [field.name for field in fields(Target)]
    for field, value in {"arch": None, **given}.items():
        place = f"{TARGETS_FILE}: the field {field!r} of {name}"
        if field not in known:
            raise TargetError(f"{place} is none of {', '.join(known)}, releases")
        if not isinstance(value, kind := kinds.get(field, str)):
            raise TargetError(f"{place} must be a {kind.__name__}")
    return Target(**given)


def images(target: str = "", release: str = "") -> list[tuple[str, str]]:
    """Each target and release that has a base, narrowed to the ones given."""
    if target:
        find_target(target, release)
    found = [
        (name, listed)
        for name, entry in _entries().items()
        for listed in entry.get("releases", {})
        if target in ("", name) and release in ("", listed)
    ]
    if not found:
        raise TargetError(f"{TARGETS_FILE} has no base for {target or 'any target'} on {release}")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    getting = commands.add_parser("get", help="print a field of a target on a release")
    getting.add_argument("field", choices=["arch", "base", "python"])
    getting.add_argument("target")
    getting.add_argument("release", nargs="?", default="")
    listing = commands.add_parser("list", help="print each image's target and release")
    listing.add_argument("--target", default="")
    listing.add_argument("--release", default="")
    options = parser.parse_args()
    try:
        if options.command == "get":
            print(getattr(find_target(options.target, options.release), options.field))
        else:
            print(*map(" ".join, images(options.target, options.release)), sep="\n")
    except TargetError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
