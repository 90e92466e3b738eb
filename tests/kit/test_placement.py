"""Under plain pytest, the headers decide on which releases our proofs run."""

import re
from pathlib import Path

import pytest

from tests.kit.builders import unified, write_files
from tests.proofs.placement import Placement
from vllm_graft.kit import read_kit

RELEASES = ("1.0", "2.0", "3.0")


def diff(releases: str, proof: str) -> str:
    return f"Releases: {releases}\nProof: {proof}\n\n" + unified("vllm/a.py", "a\n", "b\n")


@pytest.mark.parametrize(
    ("test", "fixed_upstream", "expected"),
    [
        ("proofs/test_a.py::test_new[1]", False, ["3.0"]),
        ("proofs/test_a.py::TestOld::test_it", False, ["2.0"]),
        ("proofs/test_a.py::TestOld::test_it", True, ["2.0", "3.0"]),
        ("proofs/test_a.py::test_beside_them", False, ["2.0", "3.0"]),
        ("proofs/test_b.py::test_of_no_change", False, list(RELEASES)),
        ("other/test_c.py::test_proof", False, ["1.0"]),
        ("other/test_c.py::test_beside_it", False, list(RELEASES)),
    ],
)
def test_where_a_test_runs(tmp_path, test, fixed_upstream, expected):
    files = {
        "patches/new.patch": diff(">=3.0", "tests/proofs/test_a.py::test_new"),
        "patches/old.patch": diff("2.0", "tests/proofs/test_a.py::TestOld"),
        "patches/1.0/other.patch": diff("1.0", "tests/other/test_c.py::test_proof"),
        "graft.lock": "2.0 fitted\n3.0 fitted\n",
    }
    kit = read_kit(write_files(tmp_path, files))
    file, _, name = test.partition("::")
    arguments = (tmp_path / "tests" / file, name, fixed_upstream)
    assert [r for r in RELEASES if not Placement(kit, r).why_not(*arguments)] == expected


def test_no_file_of_proofs_names_a_release():
    kit = read_kit(Path(__file__).parents[2])
    proofs = (p for change in (*kit.overrides, *kit.diffs) for p in change.header.proofs)
    files = {proof.partition("::")[0] for proof in proofs if proof.startswith("tests/proofs/")}
    release = re.compile("|".join(map(re.escape, kit.releases)))
    assert [file for file in sorted(files) if release.search((kit.root / file).read_text())] == []
