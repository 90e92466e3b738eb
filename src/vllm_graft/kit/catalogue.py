"""Renders a kit's headers as Markdown: `python3 -m vllm_graft.kit.catalogue [KIT]`."""

import re
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from vllm_graft.kit.model import Change, Header, Kit
from vllm_graft.kit.reader import default_kit, read_kit
from vllm_graft.kit.releases import precedence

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
    sections: dict[str, list[str]] = {title: [] for title in (*SECTIONS.values(), "Other")}
    for forms in _by_change(kit):
        sections[SECTIONS.get(forms[0].header.kind, "Other")] += _entry(kit, forms)
    for title, entries in sections.items():
        if entries:
            blocks += [f"## {title}", *entries]
    return "\n\n".join(blocks) + "\n"


def _by_change(kit: Kit) -> Iterable[list[Change]]:
    """Each change, followed by the files that take its place on some releases."""
    forms: dict[str, list[Change]] = {}
    for override in kit.overrides:
        forms.setdefault(override.target, []).append(override)
    for diff in kit.diffs:
        forms.setdefault((kit.displaced_by(diff) or diff).name, []).append(diff)
    return forms.values()


def _entry(kit: Kit, forms: Sequence[Change]) -> Iterator[str]:
    first = forms[0].header
    yield f"### {first.summary or forms[0].name}"
    if details := first.description.partition("\n")[2].strip():
        yield details
    upstream = dict.fromkeys(form.header.upstream for form in forms if form.header.upstream)
    proofs = dict.fromkeys(proof for form in forms for proof in form.header.proofs)
    facts = [
        *((f"{f.form.capitalize()} for {_releases(kit, f)}", _file(f, first)) for f in forms),
        ("Upstream", re.sub(r"https://\S*[\w/]", r"<\g<0>>", ", ".join(upstream))),
        ("Proof", ", ".join(f"`{proof}`" for proof in proofs)),
    ]
    yield "\n".join(f"- {label}: {fact}" for label, fact in facts if fact)


def _releases(kit: Kit, change: Change) -> str:
    if not kit.releases:
        return ", ".join(change.header.releases) or "all releases"
    known = sorted(kit.releases, key=precedence)
    return ", ".join(r for r in known if change in kit.changes_for(r)) or "no release"


def _file(change: Change, first: Header) -> str:
    """A link, and the file's own description where that differs from the entry's."""
    link = f"[`{change.name}`](../{change.name})"
    summary, _, details = change.header.description.partition("\n")
    if change.header.description == first.description:
        return link
    own = details if summary == first.summary else f"{summary}. {details}"
    return textwrap.indent(f"{link}.\n{own}".strip(), "  ").lstrip()


if __name__ == "__main__":
    root = Path(sys.argv[1]) if sys.argv[1:] else default_kit()
    print(render_catalogue(read_kit(root)), end="")
