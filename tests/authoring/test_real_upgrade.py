"""The tutorial, on vLLM's own wheels. They stay in the user's cache."""

import json
import shutil

import pytest

from vllm_graft.authoring.stock import Release
from vllm_graft.cli import main
from vllm_graft.install.plan import plan_kit
from vllm_graft.kit import read_kit, shipped_kit
from vllm_graft.kit.lock import read_pins

pytestmark = [pytest.mark.network, pytest.mark.slow, pytest.mark.usefixtures("needs_git")]


def test_our_kit_from_0_22_1_to_0_23_0(tmp_path, capsys):
    def graft(*words):
        main([*words, "--kit", str(tmp_path), "--json"])
        return json.loads(capsys.readouterr().out)

    def changed_files(release):
        stock = Release(release, release, print).tree
        return plan_kit(read_kit(tmp_path), read_pins(tmp_path), stock, release).files

    for folder in ("patches", "vendor_overrides"):
        shutil.copytree(shipped_kit() / folder, tmp_path / folder)
    shutil.copy(shipped_kit() / "graft.lock", tmp_path)
    old_overrides = tmp_path / "vendor_overrides/0.22.1/vllm"
    shutil.rmtree(old_overrides / "model_executor")
    (old_overrides / "v1/worker/gpu_model_runner.py").unlink()
    before = changed_files("0.22.1")
    findings = graft("check", "0.23.0")["changes"]
    speculator = next(f for f in findings if f["name"].endswith("eagle/cudagraph.py"))
    assert speculator["renames"] and speculator["verdict"] == "missing symbol"

    stops, report = [], graft("rebase", "0.23.0")
    while stop := report["stop"]:
        stops.append(stop["name"])
        report = graft("rebase", "--continue" if "arg_utils" in stop["name"] else "--skip")
    assert stops == [finding["name"] for finding in findings if finding["rebase"] == "stop"]
    assert graft("check", "0.23.0")["ok"]
    assert changed_files("0.22.1") == before
