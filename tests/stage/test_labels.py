"""An image cannot be labelled as something that it does not hold."""

import sys

import pytest

from tests.install.sites import FIX, RELEASE, Bench
from tests.stage.checkout import ROOT, run


@pytest.fixture
def bench(tmp_path):
    bench = Bench(tmp_path).add({"patches/fix.patch": FIX})
    bench.apply()
    return bench


def labels(bench, *arguments):
    path = f"{bench.site}:{ROOT / 'src'}"
    return run(sys.executable, "-m", "vllm_graft.stage.labels", *arguments, PYTHONPATH=path)


def test_the_digest_from_before_the_build_is_the_installed_one(bench):
    digest = labels(bench, "digest", bench.kit, RELEASE).stdout.strip()
    assert digest == bench.status().digest
    result = labels(bench, "check", "--release", RELEASE, "--digest", digest)
    assert (result.returncode, result.stdout) == (0, "")


@pytest.mark.parametrize(
    ("release", "digest", "status", "message"),
    [
        (RELEASE, "sha256:0", 1, "labelled sha256:0, and it holds the kit sha256:"),
        ("9.9", "", 1, f"VLLM_VERSION={RELEASE}"),
        (RELEASE, "", 0, "the digest label is empty"),
    ],
)
def test_other_labels(bench, release, digest, status, message):
    result = labels(bench, "check", "--release", release, "--digest", digest)
    assert result.returncode == status
    assert message in result.stdout
