"""scripts/patch_ops.sh, from the outside."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from scripts.harness.stubs import with_runtime_symbols
from tests.install.sites import STOCK, copy_real_wheel, fingerprint, write_wheel
from tests.kit.builders import unified, write_files
from tests.stage.checkout import ROOT, run
from vllm_graft.kernels.build import library_name

SCRIPT = ROOT / "scripts/patch_ops.sh"
STAGES = ["find vLLM", "install vllm-graft", "apply the kit", "compile kernels", "check imports"]


def stage(site, *options, target="cpu", **variables):
    common = ["--python", sys.executable, "--site", site, "--target", target]
    return run(SCRIPT, *common, *options, **variables)


def finished(result):
    return re.findall(r"^==> (.+): done in \d+ s$", result.stdout, re.MULTILINE)


def kit_adding(folder, source):
    return write_files(folder / "my kit", {"vendor_overrides/vllm/added.py": source})


@pytest.fixture
def small_site(tmp_path):
    """For failures, where real vLLM would only make the test slower."""
    return write_wheel(tmp_path / "site", files=with_runtime_symbols(STOCK))


@pytest.fixture(scope="module")
def real_site(tmp_path_factory):
    return copy_real_wheel(tmp_path_factory.mktemp("site"))


@pytest.mark.vllm
def test_our_kit_on_real_vllm(real_site):
    result = stage(real_site)
    assert (result.returncode, finished(result)) == (0, STAGES), result.stdout
    assert "vllm/engine/arg_utils.py: imported" in result.stdout
    assert "NOT imported" not in result.stdout
    status = run(real_site / "bin/graft", "status", cwd=real_site.parent, PYTHONPATH=str(real_site))
    assert status.returncode == 0, status.stdout
    assert f"Kit in {real_site}/vllm_graft/shipped_kit" in status.stdout


@pytest.mark.vllm
def test_a_users_kit_may_change_modules_that_need_deep_ep_or_a_driver(real_site, tmp_path):
    paths = [
        "vllm/model_executor/layers/fused_moe/prepare_finalize/deepep_ht.py",
        "vllm/platforms/cuda.py",
        "vllm/vllm_flash_attn/flash_attn_interface.py",
    ]
    texts = {path: (real_site / path).read_text() for path in paths}
    diff = "".join(unified(path, text, text + "MINE = 1\n") for path, text in texts.items())
    write_files(tmp_path, {"mine/patches/mine.patch": diff})

    result = run(
        SCRIPT,
        *("--python", sys.executable, f"--site={real_site}", "--target=cpu", "--kit", "mine"),
        cwd=tmp_path,
    )
    assert result.returncode == 0, result.stdout
    for path in paths:
        assert re.search(f"{path}: (imported|byte-compiled, NOT imported: it)", result.stdout)
        assert (real_site / path).read_text().endswith("MINE = 1\n")


def test_a_missing_package_fails_the_build_unless_it_is_declared_absent(small_site, tmp_path):
    kit = kit_adding(tmp_path, "import not_installed.inner\n")
    result = stage(small_site, "--kit", kit)
    assert (result.returncode, finished(result)) == (1, STAGES[:-1])
    assert "cannot import vllm/added.py" in result.stdout
    assert result.stdout.endswith("==> check imports: FAILED\n")

    result = stage(small_site, "--kit", kit, "--absent", "one,not_installed", "--absent", "two")
    assert result.returncode == 0, result.stdout
    assert "added.py: byte-compiled, NOT imported: it needs not_installed" in result.stdout


def test_a_kit_that_does_not_fit_changes_nothing(small_site, tmp_path):
    diff = unified("vllm/core.py", "not there\n", "new\n")
    kit = write_files(tmp_path / "kit", {"patches/misfit.patch": diff})
    before = fingerprint(small_site)
    result = stage(small_site, "--kit", kit)
    assert (result.returncode, finished(result)) == (1, [])
    assert "misfit.patch" in result.stdout
    assert fingerprint(small_site) == before


@pytest.mark.parametrize("wanted_by", ["the kit", "the runtime"])
def test_a_missing_symbol_changes_nothing(small_site, tmp_path, wanted_by):
    kit, name = kit_adding(tmp_path, "from vllm.core import gone\n"), "vllm.core:gone"
    if wanted_by == "the runtime":
        kit, name = kit_adding(tmp_path, ""), "vllm.engine.arg_utils"
        (small_site / "vllm/engine/arg_utils.py").unlink()
    before = fingerprint(small_site)
    result = stage(small_site, "--kit", kit)
    assert (result.returncode, finished(result), name in result.stdout) == (1, [], True)
    assert fingerprint(small_site) == before


def test_a_compiler_error_fails_the_build(small_site, tmp_path):
    cuda = write_files(tmp_path / "cuda", {"bin/nvcc": '#!/bin/sh\necho "given $*"\nexit 1\n'})
    (cuda / "bin/nvcc").chmod(0o755)
    kit = kit_adding(tmp_path, "")
    result = stage(small_site, "--kit", kit, target="h200", CUDA_HOME=str(cuda))
    assert (result.returncode, finished(result)) == (1, STAGES[:3])
    assert re.search("given .*sm_90a", result.stdout)


def test_a_library_of_the_same_sources_is_not_compiled_again(small_site, tmp_path):
    cuda = write_files(tmp_path / "cuda", {"bin/nvcc": "#!/bin/sh\nexit 1\n"})
    (cuda / "bin/nvcc").chmod(0o755)
    compiled = write_files(tmp_path / "compiled", {"libgraft-sm_90a-0123.so": "of other sources"})
    options = ["--kit", kit_adding(tmp_path, ""), "--absent=deep_ep", "--compiled", compiled]
    assert finished(stage(small_site, *options, target="h100", CUDA_HOME=str(cuda))) == STAGES[:3]

    library = shutil.copy(build_library(tmp_path / library_name()), compiled)
    os.chmod(library, 0o600)
    assert finished(stage(small_site, *options, target="h100", CUDA_HOME=str(cuda))) == STAGES
    (installed,) = small_site.glob("vllm_graft/kernels/lib/*")
    assert installed.read_bytes() == (compiled / library_name()).read_bytes()
    assert installed.stat().st_mode & 0o004


def build_library(path):
    command = ["g++", "-shared", f"-Wl,-soname={path.name}", "-o", path, "-xc++", "-"]
    subprocess.run(command, input=b"int large[9999] = {1};", check=True)
    return path


@pytest.mark.parametrize("fault", ["text", "cut short", "renamed"])
def test_a_false_library_fails_the_build(tmp_path, fault):
    real = build_library(tmp_path / ("other.so" if fault == "renamed" else library_name()))
    content = {"text": b"text", "cut short": real.read_bytes()[:9000]}.get(fault, real.read_bytes())
    (tmp_path / library_name()).write_bytes(content)
    options = ["--target=h100", "--release=9.9", f"--compiled={tmp_path}"]
    result = run(sys.executable, "-m", "vllm_graft.stage.kernels", *options)
    assert (result.returncode, f"{library_name()} is damaged" in result.stdout) == (1, True)


def test_kits_stack_and_each_ones_modules_are_imported(small_site, tmp_path):
    lower = kit_adding(tmp_path, "VALUE = 1\n")
    upper = {"vendor_overrides/vllm/more.py": "from vllm.added import VALUE\n"}
    result = stage(small_site, "--kit", lower, "--kit", write_files(tmp_path / "upper", upper))
    assert result.returncode == 0, result.stdout
    assert all(f"vllm/{name}.py: imported" in result.stdout for name in ("added", "more"))


def test_every_user_can_read_what_was_staged_under_a_strict_umask(small_site, tmp_path):
    kit, umask = kit_adding(tmp_path, ""), os.umask(0o077)
    try:
        result = stage(small_site, "--kit", kit)
    finally:
        os.umask(umask)
    assert result.returncode == 0, result.stdout
    needed = {path: 0o005 if path.is_dir() else 0o004 for path in small_site.rglob("*")}
    assert [path for path, bits in needed.items() if path.stat().st_mode & bits != bits] == []


KILLED_APPLY = """
import os, sys
from vllm_graft.cli import main
def kill(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("added.py"): os.kill(os.getpid(), 9)
sys.addaudithook(kill)
main(["apply", "--kit", sys.argv[1], "--site", sys.argv[2]])
"""


def test_a_run_after_a_kill_inside_apply_recovers(small_site, tmp_path):
    kit = kit_adding(tmp_path, "")
    assert run(sys.executable, "-c", KILLED_APPLY, kit, small_site).returncode == -9
    result = stage(small_site, "--kit", kit)
    assert (result.returncode, finished(result)) == (0, STAGES), result.stdout
    assert "recovering from an interrupted run" in result.stdout


def test_of_two_runs_at_once_the_second_waits(small_site, tmp_path):
    kit = kit_adding(tmp_path, "")
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: stage(small_site, "--kit", kit), range(2)))
    assert [finished(result) for result in results] == [STAGES] * 2
    assert sum("waiting for another run of the stage" in result.stdout for result in results) == 1


@pytest.mark.skipif(bool(importlib.util.find_spec("deep_ep")), reason="needs DeepEP to be missing")
def test_a_blackwell_build_needs_deepep_unless_it_is_declared_absent(small_site, tmp_path):
    kit = kit_adding(tmp_path, "")
    result = stage(small_site, "--kit", kit, target="b200")
    assert result.returncode == 1
    assert "the target b200 requires deep_ep, which is not installed" in result.stdout

    result = stage(small_site, "--kit", kit, "--absent=deep_ep", target="b200")
    assert (result.returncode, "deep_ep: NOT present" in result.stdout) == (0, True), result.stdout

    write_files(small_site, {"deep_ep/__init__.py": "raise ImportError('needs a driver')"})
    result = stage(small_site, "--kit", kit, target="b200")
    assert (result.returncode, "deep_ep: present" in result.stdout) == (0, True), result.stdout


@pytest.mark.parametrize("first_line", ["#!{python}", "#!/bin/sh"])
def test_it_finds_the_vllm_of_the_vllm_command(first_line, tmp_path):
    environment = tmp_path / "serving"
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    (site,) = environment.glob("lib/python*/site-packages")
    write_wheel(site, files=with_runtime_symbols(STOCK))
    write_files(environment, {"bin/vllm": first_line.format(python=environment / "bin/python")})
    (environment / "bin/vllm").chmod(0o755)
    (tmp_path / "links").mkdir()
    (tmp_path / "links/vllm").symlink_to(environment / "bin/vllm")

    path = f"{tmp_path / 'links'}:{os.environ['PATH']}"
    result = run(SCRIPT, "--kit", kit_adding(tmp_path, ""), PATH=path, PYTHONPATH="")
    assert f"{site}/vllm, run by {environment}/bin/python" in result.stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--bogus"], "unknown option: --bogus"),
        (["--kit"], "--kit needs a value"),
        (["--site", ""], "--site is empty"),
        (["--target", "tpu"], "unknown target 'tpu'; choose from h100, h200, a100"),
        (["--python", "/no/python"], "cannot run /no/python"),
        (["--site", "/no/site"], "no vllm package in /no/site"),
        (["--kit", "/no/kit"], "/no/kit"),
    ],
)
def test_bad_usage(small_site, options, message):
    result = stage(small_site, *options)
    assert result.returncode == 2
    assert message in result.stdout


def test_precompiling_is_a_last_stage_that_a_target_without_kernels_passes(small_site, tmp_path):
    result = stage(small_site, "--precompile", "--kit", kit_adding(tmp_path, ""))
    assert (result.returncode, finished(result)) == (0, [*STAGES, "bake caches"]), result.stdout
    assert "the target cpu has nothing to bake" in result.stdout
