"""Which caches a process uses."""

import json
import os
import stat

import pytest

from tests.install.sites import FIX, RELEASE, Bench, run_python
from tests.kit.builders import unified
from vllm_graft.runtime import bytecode
from vllm_graft.runtime.caches import MANIFEST, Gpu, Manifest, caches_folder, objection, shortfall
from vllm_graft.runtime.identity import verify_tree

H100, H200 = Gpu("9.0", "NVIDIA H100 80GB HBM3"), Gpu("9.0", "NVIDIA H200")
HOPPER, A100 = Gpu("9.0"), Gpu("8.0", "NVIDIA A100")


@pytest.mark.parametrize(
    ("made", "here", "reason"),
    [
        (Manifest("kit", "1.0", H100), H100, None),
        (Manifest("kit", "1.0", HOPPER), H200, None),
        (Manifest("kit", "1.0", H100), H200, f"made for {H100.name}, and this is {H200.name}"),
        (Manifest("kit", "1.0", HOPPER), A100, "made for compute capability 9.0"),
        (Manifest("other", "1.0", H100), H100, "made for the kit other"),
        (Manifest("kit", "2.0", H100), H100, "made for vLLM 2.0"),
    ],
)
def test_only_the_same_kit_release_and_gpu_will_do(tmp_path, made, here, reason):
    made.seal(tmp_path)
    found = objection(tmp_path, "kit", "1.0", here)
    assert reason in found if reason else found is None


@pytest.mark.parametrize(("name", "multiprocessors"), [("", 132), ("", 78), (H100.name, 78)])
def test_a_manifest_of_the_first_version_opens(tmp_path, name, multiprocessors):
    first = {
        "format": 1,
        "kit": "kit",
        "release": "1.0",
        "gpu": {"capability": "9.0", "name": name},
    }
    (tmp_path / MANIFEST).write_text(json.dumps(first))
    (tmp_path / "deep_gemm").mkdir()
    assert objection(tmp_path, "kit", "1.0", H100) is None
    assert bool(shortfall(tmp_path, multiprocessors)) == ((name, multiprocessors) == ("", 78))


@pytest.mark.parametrize("change", [{"format": 2}, {"gpu": None}, {"gpu": {"more": 1}}])
def test_a_manifest_that_is_not_understood_is_refused(tmp_path, change):
    Manifest("kit", "1.0", H100).seal(tmp_path)
    (tmp_path / MANIFEST).write_text(
        json.dumps(json.loads((tmp_path / MANIFEST).read_text()) | change)
    )
    assert objection(tmp_path, "kit", "1.0", H100)


@pytest.mark.parametrize("content", [None, b"", b"[]", b"\xff"])
def test_an_unfinished_cache_is_refused(tmp_path, content):
    if content is not None:
        (tmp_path / MANIFEST).write_bytes(content)
    assert "cannot be read" in objection(tmp_path, "kit", "1.0", H100)


def test_every_user_can_read_a_sealed_cache(tmp_path):
    cache, umask = tmp_path / "caches/one", os.umask(0o077)
    try:
        (cache / "triton").mkdir(parents=True)
        (cache / "triton/kernel").touch()
        Manifest("kit", "1.0", H100).seal(cache)
    finally:
        os.umask(umask)
    for path in (cache.parent, *cache.parent.rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) == (0o755 if path.is_dir() else 0o644)


# Says whether Python's own compiler saw the module.
IMPORT = """
import sys, vllm
compiled = []
sys.addaudithook(lambda event, args: event == "compile" and compiled.append(args[1]))
import library
assert library.where() == library.__file__
print(library.VALUE, library.__file__ in compiled)
"""
LIBRARY = "VALUE = 1\ndef where(): return where.__code__.co_filename\n"


@pytest.fixture
def baked(tmp_path, monkeypatch):
    """A small patched tree, with the bytecode of a library in its cache."""
    monkeypatch.delenv("GRAFT_CACHES", raising=False)
    bench = Bench(tmp_path)
    bench.add({"patches/a.patch": FIX}).apply()
    for folder in (tmp_path, bench.site):
        (folder / "library.py").write_text(LIBRARY)
    cache = caches_folder(bench.site) / "baked"
    cache.mkdir(parents=True)
    bytecode.store(cache, tmp_path / "library.py")
    Manifest(verify_tree(bench.site).digest, RELEASE, HOPPER).seal(cache)
    return bench


def imported(bench, **variables):
    result = run_python(bench.site, IMPORT, PYTHONDONTWRITEBYTECODE="1", **variables)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_bytecode_is_used_under_the_modules_own_path(baked):
    assert imported(baked) == ["1", "False"]


def test_the_operator_can_turn_the_caches_off_or_move_them(baked, tmp_path):
    assert imported(baked, GRAFT_CACHES="0") == ["1", "True"]
    caches_folder(baked.site).rename(tmp_path / "moved")
    assert imported(baked) == ["1", "True"]
    assert imported(baked, GRAFT_CACHES=str(tmp_path / "moved")) == ["1", "False"]


def test_another_kit_does_not_use_it(baked):
    baked.add({"patches/b.patch": unified("vllm/new.py", None, "NEW = 1\n")}).apply()
    assert imported(baked) == ["1", "True"]


def test_an_edited_module_is_compiled(baked):
    (baked.site / "library.py").write_text(LIBRARY.replace("1", "2"))
    assert imported(baked) == ["2", "True"]


def test_a_damaged_entry_is_passed_over(baked):
    (entry,) = caches_folder(baked.site).glob("baked/bytecode/*")
    entry.write_bytes(entry.read_bytes()[:-9])
    assert imported(baked) == ["1", "True"]
