"""`graft.lock`: the hash of each stock file that an override replaces, per release."""

import re
from pathlib import Path

from vllm_graft.errors import refusal
from vllm_graft.kit.releases import is_release, release_order
from vllm_graft.kit.text import encode, entries

LOCK_FILE = "graft.lock"

Pins = dict[tuple[str, str], str]
"""SHA-256 by release and path."""

_PIN = re.compile(r"(\S+) (vllm/.+) sha256: ?([0-9a-f]{64})", re.IGNORECASE)
_PREAMBLE = "# The stock file that each override replaces, per release. Written by `graft pin`.\n"


def read_pins(kit_dir: Path) -> Pins:
    path = kit_dir / LOCK_FILE
    return parse_pins(path.read_bytes()) if path.exists() else {}


def parse_pins(content: bytes) -> Pins:
    pins: Pins = {}
    for number, entry in entries(content):
        pin = _PIN.fullmatch(" ".join(entry.split()).replace("\\", "/"))
        if pin is None or not is_release(pin[1]):
            fault = "is not `RELEASE vllm/PATH sha256:HASH`"
        elif pins.setdefault((pin[1], pin[2]), pin[3].lower()) != pin[3].lower():
            fault = f"pins {pin[2]} to a second hash"
        else:
            continue
        hint = "delete that line, then run `graft pin`"
        raise refusal(f"line {number} {fault}", hint, file=LOCK_FILE)
    return pins


def format_pins(pins: Pins) -> bytes:
    keys = sorted(pins, key=lambda key: (release_order(key[0]), key))
    lines = (f"{release} {path} sha256:{pins[release, path]}\n" for release, path in keys)
    return encode(_PREAMBLE + "".join(lines))
