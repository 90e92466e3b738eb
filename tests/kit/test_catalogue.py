"""Our own changes say what they are, and the manual says the same."""

from pathlib import Path

import pytest

from vllm_graft.kit import read_kit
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
        path, *_, test = proof.partition("[")[0].split("::")
        assert f"def {test}(" in (ROOT / path).read_text()
