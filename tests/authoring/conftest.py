import json
import shutil
from dataclasses import dataclass

import pytest

from tests.authoring.upgrades import NEW, build_wheel
from tests.install.sites import Bench
from vllm_graft.cli import main


@dataclass
class Run:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def bench(tmp_path) -> Bench:
    return Bench(tmp_path)


@pytest.fixture
def graft(bench, capsys, monkeypatch, tmp_path):
    """Runs a command on the bench, with a cache of its own and no index or token."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_CONFIG_FILE", "/dev/null")
    for name in ("GH_TOKEN", "GITHUB_TOKEN", "GITHUB_API_URL", "GITHUB_SERVER_URL"):
        monkeypatch.delenv(name, raising=False)
    for name in ("PIP_FIND_LINKS", "PIP_EXTRA_INDEX_URL", "PIP_CONSTRAINT"):
        monkeypatch.delenv(name, raising=False)
    # The bench is no real vLLM. test_real_symbols.py holds the runtime against one.
    monkeypatch.setattr("vllm_graft.symbols.seam.runtime_needs", list)

    def run(*arguments) -> Run:
        code = main(["--kit", str(bench.kit), "--site", str(bench.site), *map(str, arguments)])
        return Run(code, *capsys.readouterr())

    return run


@pytest.fixture
def release(tmp_path):
    """Puts a release in the cache, as if it had been downloaded, and returns its name."""

    def cache(changed, version=NEW) -> str:
        build_wheel(tmp_path / "cache/vllm-graft/wheels" / version, version, changed)
        return version

    return cache


@pytest.fixture
def needs_git():
    if not shutil.which("git"):
        pytest.skip("needs git")
