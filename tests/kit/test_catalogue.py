"""Our own changes say what they are, and the manual says the same."""

import re
from pathlib import Path

import pytest

from tests.kit.builders import unified, write_files
from vllm_graft.kit import Override, read_kit
from vllm_graft.kit.catalogue import SECTIONS, render_catalogue

ROOT = Path(__file__).parents[2]
KIT = read_kit(ROOT)


def test_the_catalogue_is_current():
    page = (ROOT / "docs/changes.md").read_text()
    assert page == render_catalogue(KIT), "run the command at the top of docs/changes.md"


@pytest.mark.parametrize("change", [*KIT.overrides, *KIT.diffs], ids=lambda change: change.name)
def test_each_change_has_a_full_header_and_a_proof_that_exists(change):
    header = change.header
    assert header.description
    assert header.upstream
    assert header.kind in SECTIONS
    assert header.proofs
    for proof in header.proofs:
        path, *names = proof.partition("[")[0].split("::")
        assert (f"def {names[-1]}(" if names else "def test_") in (ROOT / path).read_text()


def test_no_change_is_stored_twice():
    def substance(change):
        """Without its header, and without where its hunks lie."""
        if isinstance(change, Override):
            return change.target, re.sub(rb"(?m)^#.*\n", b"", change.content)
        return re.sub(rb"(?m)^@@.*", b"", change.content.partition(b"\n+++ ")[2])

    first = {}
    for change in (*KIT.overrides, *KIT.diffs):
        assert first.setdefault(substance(change), change.name) == change.name


def test_a_change_has_one_entry_for_all_its_releases(tmp_path):
    diff = unified("vllm/a.py", "a\n", "b\n")
    files = {
        "patches/fix.patch": f"Description: Mend it\n As usual.\n\n{diff}",
        "patches/1.0/old.patch": f"Description: Mend it\n By hand.\nDisplaces: fix.patch\n\n{diff}",
        "graft.lock": "2.0 fitted\n",
    }
    page = render_catalogue(read_kit(write_files(tmp_path, files)))
    assert page.partition("## Other\n\n")[2].splitlines() == [
        *("### Mend it", "", "As usual.", ""),
        "- Diff for 2.0: [`patches/fix.patch`](../patches/fix.patch)",
        "- Diff for 1.0: [`patches/1.0/old.patch`](../patches/1.0/old.patch).",
        "  By hand.",
    ]
