"""`graft prove` on a user's kit, with real pytest processes and a small install."""

import contextlib
import io
import json
import os
import signal
import subprocess
import sys
import time

import pytest

from tests.install.sites import FIX, STOCK, Bench, fingerprint, write_wheel
from tests.kit.builders import unified
from vllm_graft.cli import main

LAZY = "def __getattr__(name):\n    raise AttributeError(name)\n"
FRAGILE = "def first(items):\n    return items[0]\n"
GUARD = unified("vllm/fragile.py", FRAGILE, FRAGILE.replace("items[0]", "items and items[0]"))

PROOFS = """
import os, signal, subprocess, sys, time
import pytest
from vllm import core, fragile, lazy

STOCK = core.step_5() == 5

def test_assertion(): assert not STOCK
def test_vllm_raises(): fragile.first([])
def test_child():
    code = "import vllm; print(vllm.core.step_5())"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"50\\n"
@pytest.mark.parametrize("n", [4, 5])
def test_cases(n): assert getattr(core, f"step_{n}")() != 5
def test_passes(): assert core.step_4() == 4
def test_never_passes(): assert core.step_4() == 5
def test_import(): import vllm._graft
def test_typo(): assert cor.step_5() == 50
def test_attribute(): STOCK and core.step5
def test_lazy_attribute(): STOCK and lazy.step5
@pytest.fixture
def fixed(): assert not STOCK
def test_fixture(fixed): pass
def test_skips_on_stock(): pytest.importorskip("vllm._graft")
@pytest.mark.gpu
def test_gpu(): assert not STOCK
@pytest.mark.parametrize("n", [0, pytest.param(1, marks=pytest.mark.skip(reason="no room"))])
def test_half_skipped(n): assert n == 0
@pytest.mark.skipif(True, reason="Missing hardware: two nodes")
def test_hardware(): assert not STOCK
@pytest.mark.gpu
@pytest.mark.skip(reason="needs an H100")
def test_gpu_skipped_by_its_kit(): assert not STOCK
@pytest.mark.skip(reason="for vLLM 1.0")
def test_skipped(): assert not STOCK
def test_skipped_silently(): pytest.skip("")
@pytest.mark.xfail(run=False)
def test_xfail(): assert not STOCK
@pytest.mark.parametrize("why", ["", "missing hardware: a disk", "no room"])
def test_in_part(why): assert not (pytest.skip(why) if why else STOCK)
def test_crash(): STOCK and os.kill(os.getpid(), signal.SIGKILL)
def test_leak():
    core.LAST = False
    assert not STOCK
def test_after_leak(): assert core.LAST
def test_notes_pid():
    with open("pids", "a") as pids: print(os.getpid(), file=pids)
    assert not STOCK
def test_notes_pid_too(): test_notes_pid()
@pytest.fixture
def server():
    yield
    if STOCK: open("stopped", "w").close()
def test_hang(server):
    if STOCK:
        with open("pids", "a") as pids: print(os.getpid(), file=pids)
        time.sleep(60)
"""

# A test's name, or a whole node id: the verdict, and words of the reason.
CASES = {
    "test_assertion": ("proven", ""),
    "test_vllm_raises": ("proven", ""),
    "test_child": ("proven", ""),
    "test_cases": ("proven", ""),
    "test_cases[4]": ("retire", "ready to retire"),
    "test_passes": ("retire", "ready to retire"),
    "test_never_passes": ("failing", "assert 4 == 5"),
    "test_import": ("invalid", "ModuleNotFoundError"),
    "test_typo": ("invalid", "NameError"),
    "test_attribute": ("invalid", "AttributeError"),
    "test_lazy_attribute": ("invalid", "AttributeError"),
    "test_fixture": ("invalid", "in setup"),
    "test_skips_on_stock": ("invalid", "skips on stock alone"),
    "test_gpu": ("not run", "needs a GPU"),
    "test_half_skipped": ("not run", "no room"),
    "test_crash": ("invalid", "killed"),
    "test_leak": ("proven", ""),
    "test_after_leak": ("retire", "ready to retire"),
    "test_absent": ("invalid", "no test has this name"),
    "test_broken.py::test_x": ("invalid", "No module named 'nowhere'"),
    "--version.py::test_x": ("invalid", "no such file"),
}


def users_kit(root, *proofs: str) -> Bench:
    bench = Bench(root)
    write_wheel(bench.site, files=STOCK | {"vllm/fragile.py": FRAGILE, "vllm/lazy.py": LAZY})
    ids = "\n ".join(p if "::" in p else f"test_kit.py::{p}" for p in proofs)
    return bench.add(
        {
            "patches/fix.patch": f"Proof: {ids}\n\n{FIX}",
            "patches/guard.patch": GUARD,
            "pytest.ini": "[pytest]\naddopts = -x --strict-markers -m 'not gpu' -k 'not child'\n",
            "test_kit.py": PROOFS,
            "test_broken.py": "import nowhere\n",
            "test_no_module.py": "import pytest\npytest.importorskip('nowhere')\n",
            "torch.py": "class cuda:\n    device_count = int\n",  # No GPU, on any machine.
        }
    )


def arguments_for(bench: Bench, *arguments: str) -> list[str]:
    return ["prove", "--kit", str(bench.kit), "--site", str(bench.site), *arguments]


def prove(bench: Bench, *arguments: str) -> tuple[int, dict]:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        code = main(arguments_for(bench, "--json", *arguments))
    return code, json.loads(printed.getvalue())


@pytest.fixture(scope="module", autouse=True)
def quick_pytest():
    """vLLM's dependencies bring pytest plugins that take longer to load than these proofs run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        yield


@pytest.fixture(scope="module")
def findings(tmp_path_factory):
    code, report = prove(users_kit(tmp_path_factory.mktemp("all"), *CASES))
    assert (code, report["ok"]) == (1, False)
    return dict(zip([*CASES, None], report["proofs"], strict=True))


@pytest.mark.parametrize("case", CASES)
def test_verdict(findings, case):
    verdict, words = CASES[case]
    assert findings[case]["verdict"] == verdict
    assert words in findings[case]["reason"]


@pytest.mark.parametrize("patched", [False, True])
def test_the_table_and_an_untouched_install(tmp_path, capsys, patched):
    bench = users_kit(tmp_path, "test_assertion", "test_gpu")
    if patched:
        bench.apply()
    before = fingerprint(bench.site)
    assert main(arguments_for(bench)) == 0
    assert fingerprint(bench.site) == before
    assert capsys.readouterr().out.splitlines()[-6:] == [
        "  verdict   stock    patched  change",
        "  proven    failed   passed   patches/fix.patch",
        "  not run   skipped  skipped  patches/fix.patch",
        "              test_kit.py::test_gpu: needs a GPU",
        "  no proof  -        -        patches/guard.patch",
        "1 proven, 1 not run, 1 no proof",
    ]


def test_strict_accepts_skips_for_missing_hardware(tmp_path):
    proofs = ("test_assertion", "test_gpu", "test_gpu_skipped_by_its_kit", "test_hardware")
    code, report = prove(users_kit(tmp_path, *proofs), "--strict")
    assert (code, report["ok"]) == (0, True)


def test_strict_names_every_other_skip(tmp_path, capsys):
    reasons = {
        "test_skipped": "for vLLM 1.0",
        "test_skipped_silently": "Skipped",
        "test_xfail": "it is marked xfail",
        "test_in_part": "no room",
        "test_no_module.py::test_x": "could not import 'nowhere'",
    }
    bench = users_kit(tmp_path, *reasons)
    assert prove(bench)[0] == 0
    assert main(arguments_for(bench, "--strict")) == 1
    refusals = capsys.readouterr().out.split("--strict does not accept this skip: ")[1:]
    for refusal, reason in zip(refusals, reasons.values(), strict=True):
        assert refusal.startswith(reason)


@pytest.mark.parametrize(("options", "processes"), [((), 2), (("--isolate",), 4)])
def test_proofs_share_a_process_unless_isolated(tmp_path, options, processes):
    bench = users_kit(tmp_path, "test_notes_pid", "test_notes_pid_too")
    assert prove(bench, *options)[0] == 0
    assert len(set((bench.kit / "pids").read_text().split())) == processes


def test_files_of_one_folder_keep_their_fixtures_and_their_own_endings(tmp_path):
    proof = "from vllm import core\ndef test_x(five): assert core.step_5() != five\n"
    fixture = "import pytest\n@pytest.fixture\ndef five(): return 5\n"
    verdicts = {
        "some/test_b.py::test_x": "proven",
        "some/test_broken.py::test_x": "invalid",
        "some/any_name.py::test_x": "proven",
        "some/more/test_c.py::test_x": "proven",
        "some/test_a.py::test_x": "proven",
    }
    files = {name.partition("::")[0]: proof for name in verdicts}
    files |= {"some/conftest.py": fixture, "some/test_broken.py": "import nowhere\n"}
    report = prove(users_kit(tmp_path, *verdicts).add(files), "fix")[1]
    assert {found["proof"]: found["verdict"] for found in report["proofs"]} == verdicts


def test_an_expected_failure_has_its_trace_and_a_surprise_has_pytests(findings):
    assert "return items[0]" in findings["test_vllm_raises"]["stock"]["trace"]
    assert "E   " in findings["test_typo"]["stock"]["trace"]
    assert "E   " in findings["test_never_passes"]["patched"]["trace"]


def test_changes_are_chosen_by_name(tmp_path):
    bench = users_kit(tmp_path, "test_never_passes")
    for name in ("guard", "guard.patch", "./patches/guard.patch"):
        code, report = prove(bench, name)
        assert (code, [p["change"] for p in report["proofs"]]) == (0, ["patches/guard.patch"])
    code, report = prove(bench, "ard.patch")
    assert code == 2
    assert "no change named 'ard.patch'" in report["errors"][0]["message"]


def test_a_proof_that_hangs_is_given_up(tmp_path):
    bench = users_kit(tmp_path, "test_hang")
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # As a shell's background job has it.
    try:
        finding = prove(bench, "--timeout=5")[1]["proofs"][0]
    finally:
        signal.signal(signal.SIGINT, handler)
    assert (finding["verdict"], finding["stock"]["reason"]) == ("invalid", "no result after 5 s")
    assert (bench.kit / "stopped").exists()


def test_a_kit_that_does_not_fit_is_refused_before_any_proof_runs(tmp_path):
    bench = users_kit(tmp_path, "test_notes_pid")
    bench.add({"patches/guard.patch": GUARD.replace("first", "other")})
    code, report = prove(bench)
    assert (code, report["errors"][0]["change"]) == (1, "patches/guard.patch")
    assert not (bench.kit / "pids").exists()


def test_another_vllm_on_the_path_is_refused(tmp_path):
    code, report = prove(users_kit(tmp_path, "test_assertion").add({"vllm/__init__.py": ""}))
    assert code == 1
    assert "kit/vllm/__init__.py, not from graft's copy" in report["errors"][0]["message"]


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_run_leaves_the_install_as_it_was(tmp_path, stop):
    bench = users_kit(tmp_path, "test_hang")
    bench.apply()
    before, scratch, pids = fingerprint(bench.site), tmp_path / "tmp", bench.kit / "pids"
    scratch.mkdir()
    command = [sys.executable, "-m", "vllm_graft", *arguments_for(bench)]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(scratch)}) as graft:
        while not (pids.exists() and pids.read_text()):
            assert graft.poll() is None
            time.sleep(0.05)
        graft.send_signal(stop)
    assert fingerprint(bench.site) == before
    if stop == signal.SIGKILL:
        os.kill(int(pids.read_text()), signal.SIGKILL)
    else:
        assert (graft.returncode, list(scratch.iterdir())) == (130, [])
        with pytest.raises(ProcessLookupError):
            os.kill(int(pids.read_text()), 0)
