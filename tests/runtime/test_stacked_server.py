"""Real vLLM with two workers, on our kit and a second one that also changes Transformers."""

import contextlib

import pytest

from tests.install.sites import copy_real_wheel, fingerprint, untrue_rows
from tests.kit.builders import EXTENDING_OVERRIDE, unified, write_files
from tests.runtime.nodes import Install, Node
from vllm_graft.cli import main

pytestmark = [pytest.mark.vllm(">0.22.1"), pytest.mark.slow]

EXTENDED = ("vllm/engine/arg_utils.py", "transformers/configuration_utils.py")
PATCHED = ("vllm/v1/worker/worker_base.py", "transformers/configuration_utils.py")


def test_every_change_runs_and_status_names_its_kit(tmp_path, capsys):
    install = Install(tmp_path, None)
    site = copy_real_wheel(install.site, "transformers")
    stock = {path: entry for path, entry in fingerprint(site).items() if "__pycache__" not in path}
    marks = tmp_path / "marks"

    def mark(text):
        return f"with open({str(marks)!r}, 'a') as _marks:\n    print({text!r}, file=_marks)\n"

    files = {f"vendor_overrides/{p}": EXTENDING_OVERRIDE + mark(f"extended {p}") for p in EXTENDED}
    for number, path in enumerate(PATCHED):
        text = (site / path).read_text()
        files[f"patches/{number}.patch"] = unified(path, text, text + mark(f"patched {path}"))
    kits = ["--kit", "@shipped", "--kit", str(write_files(tmp_path / "mine", files))]
    for command in ("pin", "apply", "status"):
        assert main([command, *kits, "--site", str(site)]) == 0
    assert not untrue_rows(site, name="transformers")

    with (
        contextlib.closing(Node(install)) as node,
        node.serve("--tensor-parallel-size=2") as server,
    ):
        assert server.complete([1, 2, 3], max_tokens=2)["finish_reason"] == "length"
        capsys.readouterr()
        assert main(["status", "--url", server.url, *kits]) == 0
    printed = capsys.readouterr().out
    assert all(f"mine: {name}" in printed for name in files) and "(2 workers)" in printed
    assert f"@shipped: vendor_overrides/{EXTENDED[0]}" in printed
    ran = {*(f"extended {path}" for path in EXTENDED), *(f"patched {path}" for path in PATCHED)}
    assert set(marks.read_text().splitlines()) == ran

    assert main(["revert", "--site", str(site)]) == 0
    assert {path: v for path, v in fingerprint(site).items() if path in stock} == stock
