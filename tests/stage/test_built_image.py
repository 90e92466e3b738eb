"""Images built on the stand-in base, which scripts/stand_in/build.sh makes."""

import contextlib
import json
import os
import re
import shutil
import sys
import sysconfig
import time
from pathlib import Path

import pytest

from scripts.harness.server import SMALL_SERVER
from tests.kit.builders import unified, write_files
from tests.stage.checkout import DEFAULT_RELEASE as RELEASE
from tests.stage.checkout import ROOT, copy_checkout, run
from tests.stage.container import container, inspect, podman
from vllm_graft.kernels.build import library_name
from vllm_graft.kit import kit_digest
from vllm_graft.stage.package import build_wheel

pytestmark = pytest.mark.slow

BASE = "localhost/vllm-stand-in"
OPTIONS = ["--isolation=chroot", "--network=host", "--pull=never"]
ON_THE_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}
COMPLETE = """
import json, urllib.request as u
body = json.dumps({"prompt": [40, 47, 54], "max_tokens": 2, "temperature": 0}).encode()
url = "http://127.0.0.1:8123/v1/completions"
asked = u.Request(url, body, {"Content-Type": "application/json"})
print(u.urlopen(asked).read().decode())
"""
MY_OVERRIDE = """\
from vllm._graft import run_stock

run_stock(globals())
logger.warning("my override ran")
"""
HOPPER_START = (ROOT / "tests/caches/hopper_start.py").read_text()
AS_ON_A_HOPPER = """
import os, pathlib, sys
from vllm_graft.caches import absent_gpu
command = [sys.executable, "-c", sys.argv[1], '{"start": {"GPU": "NVIDIA H200"}}']
os.execve(sys.executable, command, os.environ | absent_gpu.environment(pathlib.Path("/tmp")))
"""


@pytest.fixture(scope="module", autouse=True)
def base():
    if os.geteuid() or not all(map(shutil.which, ("podman", "buildah", "ip"))):
        pytest.skip("needs root, podman, buildah and ip")
    if run("podman", "image", "exists", BASE).returncode:
        pytest.skip("needs the base that scripts/stand_in/build.sh makes")


def make_image(checkout, tag, *options, kit=""):
    settings = [f"BASE_IMAGE={BASE}", "ABSENT=deep_ep", "ENGINE=podman", f"IMAGE={tag}"]
    settings += [f"KIT={kit}"]
    return run("make", "image", *settings, f"ARGS={' '.join([*OPTIONS, *options])}", cwd=checkout)


@pytest.fixture(scope="module")
def image(base):
    tag = "localhost/vllm-graft:under-test"
    result = make_image(ROOT, tag)
    assert result.returncode == 0, result.stdout
    yield tag
    podman("untag", tag, tag)  # Its layers stay, as the next build's cache.


def test_labels_and_size(image):
    found = inspect(image)
    labels = found["Config"]["Labels"]
    assert labels["vllm-graft.kit.digest"] == kit_digest(ROOT, RELEASE)
    assert (labels["vllm-graft.vllm.release"], labels["vllm-graft.target"]) == (RELEASE, "h100")
    revision = labels["org.opencontainers.image.revision"].removesuffix("-dirty")
    assert revision == run("git", "rev-parse", "HEAD").stdout.strip()
    assert found["Size"] - inspect(BASE)["Size"] < 100e6


def test_a_new_revision_of_the_same_files_gets_its_own_label(image):
    tag = "localhost/vllm-graft:relabelled"
    result = make_image(ROOT, tag, "--build-arg=REVISION=another")
    assert result.returncode == 0, result.stdout
    labels = inspect(tag)["Config"]["Labels"]
    podman("untag", tag, tag)
    assert labels["org.opencontainers.image.revision"] == "another"


def test_a_change_to_the_diffs_reuses_the_kernels(image, tmp_path):
    checkout = copy_checkout(tmp_path)
    shutil.copytree(ROOT / "scripts", checkout / "scripts")
    for name in ("Makefile", "Dockerfile", ".dockerignore", "LICENSE"):
        shutil.copy(ROOT / name, checkout)
    # One that does not fit ends the build early, after the step that matters.
    write_files(checkout, {"patches/new.patch": unified("vllm/envs.py", "not there\n", "new\n")})
    result = make_image(checkout, f"{image}-edited")
    for step in ("caches", "kernels"):
        assert re.search(rf"stage\.{step} .*\n--> Using cache", result.stdout), result.stdout
    assert result.returncode != 0
    assert "new.patch" in result.stdout


@contextlib.contextmanager
def serving(image, tmp_path, where):
    """Yields a way to run commands in the container, once it has completed a prompt."""
    from scripts.harness.tiny_model import SERVE_ARGUMENTS, build_tiny_model

    model, log = build_tiny_model(tmp_path / "model"), tmp_path / "serve.log"
    write_files(model, {"serve.yaml": "host: 127.0.0.1\nport: 8123\n"})
    run("chmod", "-R", "a+rX", model)
    arguments = ["/mnt", *SMALL_SERVER, *SERVE_ARGUMENTS, *where]
    variables = ON_THE_CPU | {"HOME": "/tmp", "USER": "vllm"}
    found = inspect(image)
    _, *health_check = (found.get("Healthcheck") or found["Config"]["Healthcheck"])["Test"]

    with container(image, arguments, model, variables, log) as (server, inside):
        deadline, failed_checks = time.monotonic() + 1200, 0
        time.sleep(5)
        while (check := inside(*health_check)).returncode:
            failed_checks += "8123/health" in check.stdout
            assert server.poll() is None, log.read_text()
            assert time.monotonic() < deadline, check.stdout + log.read_text()
            time.sleep(10)
        assert failed_checks, "it was healthy before it had started"
        answer = json.loads(inside("python3", "-c", COMPLETE).stdout)
        assert answer["usage"]["completion_tokens"] == 2
        yield inside


@pytest.mark.vllm
def test_it_serves_without_root_or_its_gpu_from_a_read_only_root(image, tmp_path):
    log = tmp_path / "serve.log"
    with serving(image, tmp_path, ["--host=127.0.0.1", "--port", "8123"]) as inside:
        assert "Read-only file system" in inside("touch", "/var/tmp/file").stdout
        assert inside("id", "-u").stdout == "2000\n"
        status = inside("graft", "status", "--url", "http://127.0.0.1:8123")
        assert status.returncode == 0, status.stdout
        started = inside("python3", "-c", AS_ON_A_HOPPER, HOPPER_START)
    assert "they need a Hopper GPU" in log.read_text()
    assert "is not used: it was made for compute capability 9.0" in log.read_text()
    assert started.returncode == 0, started.stdout
    found = json.loads(started.stdout.splitlines()[-1])["start"]
    assert (found["triton_hits"], found["is_hybrid"]) == ([True], True)
    assert (found["deep_gemm"]["shipped"], found["deep_gemm"]["compiled"]) == (1, False)


@pytest.mark.vllm
def test_a_second_kit_is_built_in_and_listed_by_the_server(tmp_path):
    extended, site = "vllm/engine/arg_utils.py", Path(sysconfig.get_path("platlib"))
    files = {f"vendor_overrides/{extended}": MY_OVERRIDE}
    for package in ("vllm", "flashinfer"):
        text = (site / package / "version.py").read_text()
        diff = unified(f"{package}/version.py", text, f"{text}MINE = 1\n")
        files[f"patches/{package}.patch"] = diff
    kit, tag = write_files(tmp_path / "my-kit", files), "localhost/vllm-graft:stacked"
    pinned = run(sys.executable, "-m", "vllm_graft", "pin", "--kit=@shipped", f"--kit={kit}")
    assert pinned.returncode == 0, pinned.stdout

    result = make_image(ROOT, tag, kit=kit)
    assert result.returncode == 0, result.stdout
    try:
        labels = inspect(tag)["Config"]["Labels"]
        with serving(tag, tmp_path, ["--config", "/mnt/serve.yaml"]) as inside:
            listed = inside("graft", "status", "--url", "http://127.0.0.1:8123").stdout
            status = inside("graft", "status", "--kit=@shipped", "--kit=/opt/kits/my-kit")
    finally:
        podman("untag", tag, tag)
    digest = kit_digest([ROOT, kit], RELEASE)
    assert (labels["vllm-graft.kit.digest"], labels["vllm-graft.kit.added"]) == (digest, "my-kit")
    assert all(word in listed for word in (digest, *(f"my-kit: {name}" for name in files))), listed
    assert status.returncode == 0, status.stdout
    assert "my override ran" in (tmp_path / "serve.log").read_text()


def test_the_example_dockerfile(tmp_path):
    example = (ROOT / "examples/Dockerfile").read_text()
    assert "\n".join(example.splitlines()[-3:]) in (ROOT / "docs/install.md").read_text()
    build_wheel(ROOT, tmp_path)
    checks = f"RUN graft status && find /opt/python -name {library_name()} | grep .\n"
    write_files(tmp_path, {"Dockerfile": example + checks})
    options = [*OPTIONS, "--layers=false", f"--build-arg=BASE_IMAGE={BASE}"]
    tag = "localhost/vllm-graft:example-under-test"
    output = podman("build", *options, "--tag", tag, tmp_path)
    podman("rmi", tag)
    assert kit_digest(ROOT, RELEASE) in output
