"""`graft.lock`: the releases that a kit was fitted to, and the stock files that it replaces."""

import re
from collections.abc import Iterable
from pathlib import Path

from vllm_graft.errors import refusal
from vllm_graft.kit.releases import is_release, release_order
from vllm_graft.kit.text import encode, entries

LOCK_FILE = "graft.lock"

Pins = dict[tuple[str, str], str]
"""SHA-256 by release and path."""

_PIN = re.compile(r"(\S+) ([\w.-]+/.+) sha256: ?([0-9a-f]{64})", re.IGNORECASE)
_FITTED = re.compile(r"(\S+)\s+fitted", re.IGNORECASE)
_PREAMBLE = "# The stock file that each override replaces, per release. Written by `graft pin`.\n"


def read_pins(kit_dir: Path) -> Pins:
    path = kit_dir / LOCK_FILE
    return parse_pins(path.read_bytes()) if path.exists() else {}


def read_fitted(kit_dir: Path) -> frozenset[str]:
    """The releases of the lock's `RELEASE fitted` lines."""
    path = kit_dir / LOCK_FILE
    lines = entries(path.read_bytes()) if path.is_file() else ()
    return frozenset(filter(None, (_fitted(entry) for _, entry in lines)))


def _fitted(entry: str) -> str | None:
    line = _FITTED.fullmatch(entry)
    return line[1] if line and is_release(line[1]) else None


def parse_pins(content: bytes) -> Pins:
    pins: Pins = {}
    for number, entry in entries(content):
        if _fitted(entry):
            continue
        pin = _PIN.fullmatch(" ".join(entry.split()).replace("\\", "/"))
        if pin is None or not is_release(pin[1]):
            fault = "is not `RELEASE PACKAGE/PATH sha256:HASH`"
        elif pins.setdefault((pin[1], pin[2]), pin[3].lower()) != pin[3].lower():
            fault = f"pins {pin[2]} to a second hash"
        else:
            continue
        hint = "delete that line, then run `graft pin`"
        raise refusal(f"line {number} {fault}", hint, file=LOCK_FILE)
    return pins


def format_pins(pins: Pins, fitted: Iterable[str] = ()) -> bytes:
    known = (f"{release} fitted\n" for release in sorted(fitted, key=release_order))
    keys = sorted(pins, key=lambda key: (release_order(key[0]), key))
    lines = (f"{release} {path} sha256:{pins[release, path]}\n" for release, path in keys)
    return encode(_PREAMBLE + "".join((*known, *lines)))
