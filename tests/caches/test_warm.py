"""`graft warm`, and the make target around it."""

import importlib.metadata
import json
import os
import sys

import pytest

from scripts.harness import host
from scripts.harness.server import SMALL_SERVER, serve
from tests.install.sites import write_wheel
from tests.kit.builders import write_files
from tests.stage.checkout import run
from vllm_graft.cli import main
from vllm_graft.runtime import caches
from vllm_graft.warm.harvest import harvest

OPS = "0.7.6/90a/cached_ops"


def test_it_keeps_what_was_compiled_and_nothing_about_the_machine(tmp_path):
    workspace = "flashinfer/.cache/flashinfer"
    kept = {
        "triton/KEY/kernel.autotune.json": "triton/KEY/kernel.autotune.json",
        "deep_gemm/cache/gemm.1/.committed": "deep_gemm/cache/gemm.1/.committed",
        "vllm/modelinfos/model.json": "modelinfos/model.json",
        "vllm/torch_compile_cache/a/graph": "vllm/torch_compile_cache/a/graph",
        f"{workspace}/{OPS}/topk/topk.so": f"flashinfer_libraries/{OPS}/topk/topk.so",
        f"{workspace}/{OPS}/gdn_cute_dsl/kernel.o": f"flashinfer/{OPS}/gdn_cute_dsl/kernel.o",
    }
    dropped = [
        "log",
        "deep_gemm/tmp/1/kernel.cu",
        "inductor/locks/a.lock",
        "vllm/gpu_p2p_access_cache_for_0,1.json",
        f"{workspace}/{OPS}/topk/build.ninja",
        f"{workspace}/{OPS}/topk/topk.o",
        f"{workspace}/0.7.6/90a/generated/topk.cu",
    ]
    write_files(tmp_path / "scratch", {name: name for name in [*kept, *dropped]})
    harvest(tmp_path / "scratch", cache := tmp_path / "cache")
    files = filter(os.path.isfile, cache.rglob("*"))
    assert {file.read_text(): str(file.relative_to(cache)) for file in files} == kept


def test_it_refuses_an_install_without_a_kit(tmp_path, capsys):
    assert main(["warm", "model", "--site", str(write_wheel(tmp_path))]) == 1
    assert "holds no kit" in capsys.readouterr().err


COPIES = """
import json, os, sys, vllm
from vllm._graft import compilers
compilers.show_caches()
from flashinfer.jit.core import gen_jit_spec
spec = gen_jit_spec("sampling", [])
spec.load = lambda path=None: path
print(spec.try_load())
"""


@pytest.mark.vllm
@pytest.mark.skipif(host.device() != "cpu", reason="its cache is labelled for the CPU")
def test_copies_go_to_the_operators_folders_and_replace_nothing(tmp_path):
    from vllm._graft.identity import installed_kit

    version = importlib.metadata.version("flashinfer-python")
    library = f"flashinfer_libraries/{version}/90a/cached_ops/sampling/sampling.so"
    parts = ["vllm/a/new", "vllm/a/known", "inductor/new", "flashinfer/new", library]
    cache = write_files(tmp_path / "caches/warmed", dict.fromkeys(parts, "shipped"))
    kit = installed_kit()
    caches.Manifest(kit.digest, kit.release, caches.Gpu("", "CPU")).seal(cache)
    write_files(tmp_path, {"v/a/known": "own"})

    folders = {"VLLM_CACHE_ROOT": "v", "TORCHINDUCTOR_CACHE_DIR": "i", "GRAFT_CACHES": "caches"}
    variables = {name: str(tmp_path / folder) for name, folder in folders.items()}
    variables |= {"FLASHINFER_WORKSPACE_BASE": str(tmp_path), "FLASHINFER_CUDA_ARCH_LIST": "9.0a"}
    result = run(sys.executable, "-c", COPIES, **variables)
    assert result.stdout.splitlines()[-1] == str(cache / library), result.stdout
    copies = ("v/a/new", "i/new", ".cache/flashinfer/new", "v/a/known")
    assert [(tmp_path / name).read_text() for name in copies] == [*["shipped"] * 3, "own"]


def warm(*arguments, **variables):
    return run(sys.executable, "-m", "vllm_graft", "warm", *arguments, **variables)


@pytest.mark.slow
@pytest.mark.vllm
def test_a_later_server_uses_what_it_warmed(tmp_path):
    from scripts.harness.tiny_model import SERVE_ARGUMENTS, build_tiny_model

    model, flags = build_tiny_model(tmp_path / "model"), [*SMALL_SERVER, *SERVE_ARGUMENTS]
    for_clients = ["--api-key=theirs", "--ssl-certfile=/absent.pem", "--ssl-keyfile=/absent.key"]
    result = warm(model, f"--output={tmp_path}/caches", "--", *flags, *for_clients)
    assert result.returncode == 0, result.stdout
    (cache,) = (tmp_path / "caches").iterdir()

    variables = {"GRAFT_CACHES": str(cache.parent), "VLLM_CACHE_ROOT": str(tmp_path / "empty")}
    with serve(model, flags, log=tmp_path / "log", environment=variables) as server:
        server.complete([40, 41], max_tokens=1)
    assert f"using the compile cache {cache}" in server.log.read_text()
    assert not (tmp_path / "empty/modelinfos").exists(), "it inspected the model class again"


@pytest.mark.slow
@pytest.mark.vllm
def test_a_failed_start_shows_vllms_complaint_and_leaves_no_cache(tmp_path):
    result = warm("model", f"--output={tmp_path}", "--", "--no-such-option")
    assert (result.returncode, list(tmp_path.iterdir())) == (1, [])
    assert "unrecognized arguments: --no-such-option" in result.stdout


# Stands in for a container engine, which would need a GPU. It logs its calls.
ENGINE = """#!{python}
import json, os, sys
command, last = sys.argv[1], sys.argv[-1]
context = open(last + "/Dockerfile").read() if command == "build" else None
print(json.dumps([sys.argv[1:], context]), file=open(sys.argv[0] + ".log", "a"))
if command == "create":
    print("container")
if command == "start":
    print(json.dumps({{"caches": "/site/vllm-graft-caches", "gpu": "NVIDIA H200"}}))
    sys.exit(int(os.environ["STATUS"]))
"""


def warm_image(folder, *settings, status=0):
    engine = folder / "docker"
    engine.write_text(ENGINE.format(python=sys.executable))
    engine.chmod(0o755)
    result = run("make", "warm-image", f"ENGINE={engine}", *settings, STATUS=str(status))
    log = folder / "docker.log"
    calls = map(json.loads, log.read_text().splitlines() if log.exists() else [])
    return result, {words[0]: (words, context) for words, context in calls}


def test_make_runs_it_in_the_image_and_adds_one_layer(tmp_path):
    flags = """ARGS=--speculative-config '{"method": "mtp"}'"""
    settings = [f"MODEL={tmp_path}", "IMAGE=host:5000/mine", flags, "RUN_ARGS=--gpus device=1"]
    result, calls = warm_image(tmp_path, *settings)
    assert result.returncode == 0, result.stdout
    created, _ = calls["create"]
    assert created[-4:] == [str(tmp_path), "--", "--speculative-config", '{"method": "mtp"}']
    assert f"{tmp_path}:{tmp_path}:ro" in created
    assert [created[i + 1] for i, word in enumerate(created) if word == "--gpus"] == ["device=1"]
    built, dockerfile = calls["build"]
    assert built[built.index("--tag") + 1] == "host:5000/mine:latest-warm"
    layer = 'COPY ["warmed", "/site/vllm-graft-caches"]'
    assert dockerfile.splitlines()[:2] == ["FROM host:5000/mine:latest", layer]


def test_make_builds_nothing_after_a_failure_and_removes_its_container(tmp_path):
    result, calls = warm_image(tmp_path, "MODEL=org/model", status=1)
    assert result.returncode != 0
    assert list(calls) == ["create", "start", "rm"]


def test_make_needs_a_model(tmp_path):
    result, calls = warm_image(tmp_path)
    assert (result.returncode != 0, calls) == (True, {})
    assert "MODEL=" in result.stdout
