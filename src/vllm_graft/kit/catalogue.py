"""Renders a kit's headers as Markdown: `python3 -m vllm_graft.kit.catalogue [KIT]`."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from vllm_graft.kit.model import Change, Kit
from vllm_graft.kit.reader import default_kit, read_kit
from vllm_graft.kit.releases import release_order

SECTIONS = {
    "fix": "Fixes",
    "backport": "Back-ports",
    "hardening": "Hardening",
    "feature": "Features",
}

_PREAMBLE = """# Changes

What the kit changes in vLLM. A change's proof is a test that fails on stock vLLM and passes with
the kit. This page is generated from the [headers](kits.md#headers) of the changes:

    PYTHONPATH=src python3 -m vllm_graft.kit.catalogue > docs/changes.md"""


def render_catalogue(kit: Kit) -> str:
    blocks = [_PREAMBLE]
    sections: dict[str, list[Change]] = {title: [] for title in (*SECTIONS.values(), "Other")}
    for change in (*kit.overrides, *kit.diffs):
        sections[SECTIONS.get(change.header.kind, "Other")].append(change)
    for title, changes in sections.items():
        if changes:
            blocks += [f"## {title}", *(block for c in changes for block in _entry(kit, c))]
    return "\n\n".join(blocks) + "\n"


def _entry(kit: Kit, change: Change) -> Iterator[str]:
    header = change.header
    yield f"### {header.summary or change.name}"
    if details := header.description.partition("\n")[2].strip():
        yield details
    known = kit.releases or header.releases
    releases = sorted(filter(change.applies_to, known), key=release_order)
    facts = {
        change.form.capitalize(): f"[`{change.name}`](../{change.name})",
        "Releases": ", ".join(releases) if known else "all",
        "Upstream": re.sub(r"https://\S*[\w/]", r"<\g<0>>", header.upstream),
        "Proof": ", ".join(f"`{proof}`" for proof in header.proofs),
    }
    yield "\n".join(f"- {label}: {fact}" for label, fact in facts.items() if fact)


if __name__ == "__main__":
    root = Path(sys.argv[1]) if sys.argv[1:] else default_kit()
    print(render_catalogue(read_kit(root)), end="")
