"""The tutorial, on vLLM's own wheels. They stay in the user's cache."""

import json
import shutil

import pytest

from vllm_graft.cli import main
from vllm_graft.kit import kit_digest, shipped_kit

pytestmark = [pytest.mark.network, pytest.mark.slow, pytest.mark.usefixtures("needs_git")]


def test_our_kit_from_0_22_1_to_0_23_0(tmp_path, capsys):
    def graft(*words):
        main([*words, "--kit", str(tmp_path), "--json"])
        return json.loads(capsys.readouterr().out)

    for folder in ("patches", "vendor_overrides"):
        shutil.copytree(shipped_kit() / folder, tmp_path / folder)
    shutil.copy(shipped_kit() / "graft.lock", tmp_path)
    digest = kit_digest(tmp_path, "0.22.1")
    findings = graft("check", "0.23.0")["changes"]
    speculator = next(f for f in findings if f["name"].endswith("eagle/cudagraph.py"))
    assert speculator["verdict"] == "target renamed"

    stops, report = [], graft("rebase", "0.23.0")
    while stop := report["stop"]:
        stops.append(stop["name"])
        report = graft("rebase", "--continue" if "arg_utils" in stop["name"] else "--skip")
    assert stops == [finding["name"] for finding in findings if finding["rebase"] == "stop"]
    assert {finding["verdict"] for finding in graft("check", "0.23.0")["changes"]} == {"applies"}
    assert kit_digest(tmp_path, "0.22.1") == digest
