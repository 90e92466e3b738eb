"""`graft prove` on a stack whose kits change vLLM and a package beside it."""

import json

from tests.install.sites import (
    FIX,
    FIXED_CORE,
    NEIGHBOUR_FIX,
    fingerprint,
    write_neighbour,
    write_wheel,
)
from tests.kit.builders import unified, write_files
from vllm_graft.cli import main

FURTHER = unified("vllm/core.py", FIXED_CORE, FIXED_CORE.replace("return 50", "return 500"))
OURS = {
    "patches/fix.patch": f"Proof: test_it.py::test_fix\n{FIX}",
    "test_it.py": "from vllm import core\ndef test_fix(): assert core.step_5() != 5\n",
}
THEIRS = {
    "patches/beside.patch": f"Proof: test_it.py::test_beside\n{NEIGHBOUR_FIX}",
    "patches/fix.patch": f"Proof: test_it.py::test_fix\n{FURTHER}",
    "patches/needless.patch": "Proof: test_it.py::test_needless\n"
    + unified("vllm/new.py", None, "A = 1\n"),
    "test_it.py": """
from flashinfer import decode
from vllm import core
def test_beside(): assert decode.step_5() == 50
def test_fix(): assert core.step_5() != 50
def test_needless(): assert core.step_5() != 5
""",
}


def test_each_kit_is_proven_against_the_kits_below_it(tmp_path, capsys):
    site = write_neighbour(write_wheel(tmp_path / "site"))
    ours, theirs = write_files(tmp_path / "ours", OURS), write_files(tmp_path / "theirs", THEIRS)
    options = ["--kit", str(ours), "--kit", str(theirs), "--site", str(site), "--json"]

    def verdicts(*names):
        capsys.readouterr()
        main(["prove", *names, *options])
        proofs = json.loads(capsys.readouterr().out)["proofs"]
        return [(proof["kit"], proof["change"], proof["verdict"]) for proof in proofs]

    assert verdicts("theirs/patches/beside.patch") == [("theirs", "patches/beside.patch", "proven")]
    assert main(["apply", *options]) == 0
    before = fingerprint(site)
    assert verdicts() == [
        ("ours", "patches/fix.patch", "proven"),
        ("theirs", "patches/beside.patch", "proven"),
        ("theirs", "patches/fix.patch", "proven"),
        ("theirs", "patches/needless.patch", "retire"),
    ]
    assert fingerprint(site) == before
