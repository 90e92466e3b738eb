"""targets.json is the one definition of the images: make, bake and the stage script follow it."""

import json
import os
import re
import shutil
import sys

import pytest

from scripts.harness.stubs import with_runtime_symbols
from tests.install.sites import STOCK, write_wheel
from tests.kit.builders import write_files
from tests.stage.checkout import DEFAULT_RELEASE, ROOT, VERSION, copy_checkout, run
from vllm_graft.kit import kit_digest
from vllm_graft.stage import targets
from vllm_graft.stage.targets import TargetError, find_target, images

needs_make = pytest.mark.skipif(not shutil.which("make"), reason="needs make")
needs_buildx = pytest.mark.skipif(
    not shutil.which("docker-buildx"), reason="needs docker-buildx: see scripts/with_build_tools.sh"
)

VENDOR = {
    "arch": "ivcore11",
    "python": "/opt/vendor/bin/python3.10",
    "releases": {"0.22.1": {"base": "vendor.example/vllm:0.22.1-corex"}},
}


@pytest.fixture
def engine(tmp_path):
    """A program in place of docker, which records its calls and fails on one that holds FAIL_ON."""
    program = tmp_path / "engine"
    program.write_text(
        f'#!/bin/sh\necho "$*" >>"{tmp_path}/calls"\n'
        'case "$*" in *"${FAIL_ON:-nothing}"*) exit 1 ;; esac\n'
    )
    program.chmod(0o755)
    (tmp_path / "calls").touch()
    return program


def calls(engine):
    return engine.with_name("calls").read_text().splitlines()


@pytest.fixture
def vendors_checkout(tmp_path):
    checkout = copy_checkout(tmp_path / "checkout")
    shutil.copytree(ROOT / "scripts", checkout / "scripts")
    for name in ("Makefile", "Dockerfile"):
        shutil.copy(ROOT / name, checkout)
    data = checkout / "src/vllm_graft/stage/targets.json"
    data.write_text(json.dumps({"targets": {"corex": VENDOR}}))
    return checkout


def test_every_image_has_a_base_of_its_release():
    assert {name for name, _ in images()} >= {"h100", "h200", "a100", "l40s", "b200", "rocm", "cpu"}
    assert {name for name, _ in images()} == {name for name, _ in images(release=DEFAULT_RELEASE)}
    for name, release in images():
        assert release in find_target(name, release).base


def test_a_release_overrides_the_targets_fields():
    assert find_target("h100", DEFAULT_RELEASE).kernels
    assert find_target("h100", "0.22.1").kernels
    assert not find_target("h100", "0.10.1.1").kernels
    assert find_target("h100", "9.9").kernels


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"targets": {"x": {"arch": "a",}}}', "is not JSON"),
        ('{"x": {"arch": "a"}}', '"targets"'),
        ('{"targets": {"x": {}}}', "'arch' of x must be a str"),
        ('{"targets": {"x": {"arch": "a", "kernel": true}}}', "'kernel' of x is none of arch,"),
        ('{"targets": {"x": {"arch": "a", "absent": "deep_ep"}}}', "'absent' of x must be a list"),
        ('{"targets": {"x": {"releases": {"1.0": "my/base"}}}}', "releases of x must be objects"),
    ],
)
def test_a_malformed_entry_is_named(monkeypatch, tmp_path, text, message):
    monkeypatch.setattr(targets, "TARGETS_FILE", write_files(tmp_path, {"t.json": text}) / "t.json")
    with pytest.raises(TargetError, match=message):
        find_target("x", "1.0")


@needs_make
def test_one_entry_gives_a_vendors_image(vendors_checkout, engine):
    result = run("make", "images", f"ENGINE={engine}", cwd=vendors_checkout)
    assert result.returncode == 0, result.stdout
    (call,) = calls(engine)
    assert "-vllm0.22.1-corex " in call
    assert "BASE_IMAGE=vendor.example/vllm:0.22.1-corex --build-arg PYTHON=/opt/vendor/" in call


def test_a_vendors_vllm_is_patched_with_no_compiler(vendors_checkout, tmp_path):
    site = write_wheel(
        tmp_path / "vendor/dist-packages", "0.22.1+corex.4.4", with_runtime_symbols(STOCK)
    )
    kit = write_files(tmp_path / "kit", {"vendor_overrides/0.22.1/vllm/added.py": ""})
    result = run(
        vendors_checkout / "scripts/patch_ops.sh",
        *("--python", sys.executable, "--target", "corex", "--kit", kit),
        PYTHONPATH=str(site),
    )
    assert result.returncode == 0, result.stdout
    assert "corex has no kernels on vLLM 0.22.1\n" in result.stdout
    assert (site / "vllm/added.py").exists()


@needs_make
def test_images_goes_on_after_a_failure_and_names_it(engine):
    result = run("make", "images", "TARGET=a100", f"ENGINE={engine}", FAIL_ON="vllm0.22.1")
    assert result.returncode != 0
    assert len(calls(engine)) == len(images("a100"))
    assert re.search(r"did not build: \S+-vllm0.22.1-a100\n", result.stdout)


@needs_make
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["image", "TARGET=rocm", "VLLM=0.10.1.1"], "no base for rocm on vLLM 0.10.1.1"),
        (["images", "TARGET=tpu"], "unknown target 'tpu'"),
        (["images", "VLLM=9.9"], "no base for any target on 9.9"),
        (["push"], "name the registry"),
        (["push", "REGISTRY=team"], "REGISTRY must be HOST"),
        (["push", "REGISTRY=https://localhost:1"], "REGISTRY must be HOST"),
    ],
)
def test_bad_usage_runs_nothing(engine, arguments, message):
    result = run("make", *arguments, f"ENGINE={engine}")
    assert (result.returncode, calls(engine)) == (2, [])
    assert message in result.stdout


@needs_make
def test_nothing_is_pushed_while_an_image_is_missing(engine):
    arguments = ["push", "REGISTRY=localhost:1", "TARGET=cpu", f"ENGINE={engine}"]
    result = run("make", *arguments, FAIL_ON="vllm0.22.1")
    assert re.search(r"not built: \S+-vllm0.22.1-cpu\.", result.stdout)
    assert all(call.startswith("image inspect") for call in calls(engine))


@needs_make
@needs_buildx
def test_bake_builds_what_make_images_does(engine):
    baked = json.loads(run("make", "bake", "ARGS=--progress=quiet --print").stdout)["target"]
    assert len(baked) == len(images())
    assert run("make", "images", "VLLM=0.22.1", f"ENGINE={engine}").returncode == 0
    for (name, _), call in zip(images(release="0.22.1"), calls(engine), strict=True):
        image = baked[f"{name}-0_22_1"]
        assert f"--target {image['target']} --tag {image['tags'][0]} " in call
        assert image["args"] | {"ABSENT": ""} == dict(re.findall(r"--build-arg (\w+)=(\S*)", call))
        assert image["args"]["KIT_DIGEST"] == kit_digest(ROOT, "0.22.1")


def test_the_files_that_repeat_the_version_agree():
    assert f'kit_version = "{VERSION}"' in (ROOT / "docker-bake.hcl").read_text()
    assert f"vllm_graft-{VERSION}-py3" in (ROOT / "examples/Dockerfile").read_text()
    assert f"vllm-openai:v{DEFAULT_RELEASE}\n" in (ROOT / "examples/Dockerfile").read_text()
    assert os.path.samefile(ROOT / "docker-bake.json", ROOT / "src/vllm_graft/stage/targets.json")
