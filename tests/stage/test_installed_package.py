"""pip installs the package into another environment, where it works with the checkout gone."""

import os
import shutil
import sys
import sysconfig

import pytest

from scripts.harness.server import SMALL_SERVER, serve
from tests.conftest import RELEASE
from tests.install.sites import copy_real_wheel
from tests.stage.checkout import ROOT, copy_checkout, run
from vllm_graft.kernels.build import library_name
from vllm_graft.kit import kit_digest

pytestmark = [pytest.mark.slow, pytest.mark.network, pytest.mark.vllm(">0.22.1")]


def succeed(*command, cwd):
    result = run(*command, cwd=cwd)
    assert result.returncode == 0, result.stdout
    return result.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_patches_compiles_and_serves(source, tmp_path, monkeypatch):
    from scripts.harness.tiny_model import SERVE_ARGUMENTS, build_tiny_model

    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    checkout, environment = copy_checkout(tmp_path / "checkout"), tmp_path / "environment"
    python, graft = environment / "bin/python", environment / "bin/graft"
    succeed(sys.executable, "-m", "venv", environment, cwd=tmp_path)
    if source == "wheel":
        succeed(python, "-m", "pip", "wheel", checkout, cwd=tmp_path)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        shutil.copy(ROOT / ".gitignore", checkout)
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for step in (["init"], ["add", "."], ["commit", "--message=kit"]):
            succeed(*git, *step, cwd=checkout)
        requirement = f"git+{checkout.as_uri()}"
    succeed(python, "-m", "pip", "install", requirement, cwd=tmp_path)
    shutil.rmtree(checkout)

    # The environment gets a stock vLLM of its own, and borrows vLLM's dependencies from this one.
    (site,) = environment.glob("lib/python*/site-packages")
    succeed(python, "-m", "pip", "uninstall", "--yes", "setuptools", cwd=tmp_path)
    copy_real_wheel(site)
    borrowed = sysconfig.get_path("platlib")
    (site / "borrowed.pth").write_text(f"import site; site.addsitedir({borrowed!r})\n")

    digest = kit_digest(ROOT, RELEASE)
    applied = succeed(graft, "apply", cwd=tmp_path)
    assert f"Kit in {site}/vllm_graft/shipped_kit" in applied
    assert digest in applied
    succeed(python, "-m", "vllm_graft.kernels.build", cwd=tmp_path)
    assert os.path.getsize(site / "vllm_graft/kernels/lib" / library_name()) > 0

    model = build_tiny_model(tmp_path / "model")
    monkeypatch.setattr(sys, "executable", str(python))
    with serve(model, [*SMALL_SERVER, *SERVE_ARGUMENTS], log=tmp_path / "serve.log") as server:
        assert server.complete([40, 47, 54], max_tokens=2)["finish_reason"] == "length"
        assert digest in succeed(graft, "status", "--url", server.url, cwd=tmp_path)
