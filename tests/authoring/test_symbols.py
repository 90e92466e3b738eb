"""What `check`, `rebase` and `pin` make of the symbols that a user's kit takes from vLLM."""

import pytest

from tests.authoring.upgrades import MODEL, NEW, applied, core, fix
from tests.install.sites import CORE, RELEASE, STOCK, fingerprint
from tests.kit.builders import unified, write_files
from vllm_graft.kit import read_kit

pytestmark = pytest.mark.usefixtures("needs_git")

PATH, DIFF = "vllm/core.py", "patches/fix.patch"
OVERRIDE = f"vendor_overrides/{PATH}"
EXTENDING = "from vllm._graft import run_stock\n\nrun_stock(globals())\n"
DECLARING = f"{EXTENDING}from vllm._graft.seam import Symbol\n"
RENAMED = {MODEL: "class Network:\n    size = 1\n"}
NAME = "vllm.config.model:Model"
IMPORT = "from vllm.config.model import Model"


def adding(lines):
    return unified(PATH, CORE, f"{CORE}{lines}\n")


@pytest.fixture
def missing(bench, graft, release):
    def run(kit, changed):
        bench.add(kit).pin()
        result = graft("check", release(changed), "--json")
        names = [gap["symbol"] for change in result.json["changes"] for gap in change["missing"]]
        assert result.code == 1 or not names
        return names

    return run


@pytest.mark.parametrize(
    ("kit", "expected"),
    [
        ({DIFF: adding(IMPORT)}, [NAME]),
        ({DIFF: adding("def late():\n    from .config.model import Model")}, [NAME]),
        ({DIFF: adding("import vllm.gone.module")}, ["vllm.gone.module"]),
        ({DIFF: adding(f"try:\n    {IMPORT}\nexcept ImportError:\n    pass")}, []),
        ({DIFF: adding(f"try:\n    {IMPORT}\nexcept ImportError:\n    raise")}, [NAME]),
        ({DIFF: adding(f"try:\n    {IMPORT}\nexcept Exception:\n    import vllm.no")}, ["vllm.no"]),
        ({DIFF: adding("try:\n    import vllm.envs\nexcept Exception:\n    import vllm.no")}, []),
        ({DIFF: adding(f"import typing\nif typing.TYPE_CHECKING:\n    {IMPORT}")}, []),
        ({DIFF: adding("import torch.gone\nfrom sympy import Symbol\nSymbol('x')")}, []),
        ({DIFF: f"Depends: {NAME}, the other.patch\n{fix(5)}"}, [NAME]),
        ({DIFF: f"depends: vllm.config.model.Network.size\n{fix(5)}"}, []),
        ({DIFF: f"Depends: vlm.core:step_1\n{fix(5)}"}, ["vlm.core:step_1"]),
        ({OVERRIDE: f"{CORE}{IMPORT}\n"}, [NAME]),
        ({OVERRIDE: f"# Depends: {NAME}\n{EXTENDING}"}, [NAME]),
        ({OVERRIDE: f"{DECLARING}Symbol('{NAME}', since='2.0')"}, []),
        ({OVERRIDE: f"{DECLARING}Symbol('vllm.core', wraps='step_1 x')"}, ["vllm.core:x"]),
        ({OVERRIDE: f"{DECLARING}Symbol(__name__)"}, ["Symbol(__name__)"]),
        ({OVERRIDE: f"{EXTENDING}print(step_1, globals()['step_2'])"}, []),
        ({OVERRIDE: f"{EXTENDING}print(x, globals()['y'])"}, ["vllm.core:x", "vllm.core:y"]),
        ({OVERRIDE: f"{EXTENDING}_stock = z\ndef z(): ...\nprint(z)"}, ["vllm.core:z"]),
        ({f"vendor_overrides/{MODEL}": f"{EXTENDING}Network.a = 1\nprint(Network.a)"}, []),
        (
            {f"vendor_overrides/{MODEL}": f"{EXTENDING}Network.a = [Network.a]"},
            ["vllm.config.model:Network.a"],
        ),
        (
            {OVERRIDE: f"{EXTENDING}from vllm._graft.kernels import attach\nattach('no', {{}})"},
            ["vllm_graft.adapters.no"],
        ),
        ({DIFF: adding(IMPORT), f"vendor_overrides/{MODEL}": f"{EXTENDING}Model = 1\n"}, []),
        (
            {
                DIFF: adding("import vllm.own"),
                "patches/z.diff": unified("vllm/own.py", None, "1\n"),
            },
            [],
        ),
        ({DIFF: adding("def a(flag): ...\ndef b():\n    return flag")}, ["flag"]),
        ({DIFF: adding("class A:\n    n = 1\n    def f(self): return n")}, ["n"]),
        ({DIFF: adding("def a(n):\n    return lambda: [n + m for m in range(len(__file__))]")}, []),
        ({DIFF: adding("from vllm.config.model import *\nNetwork, Model")}, ["Model"]),
    ],
)
def test_a_change_that_lacks_a_symbol_fails_by_its_name(missing, kit, expected):
    assert missing(kit, RENAMED) == expected


def test_stocks_own_faults_are_not_the_changes(missing):
    faults = "import vllm.absent\ndef broken():\n    return nowhere\n"
    assert missing({DIFF: fix(5)}, {PATH: faults + CORE}) == []


def test_a_name_that_upstream_renamed_around_a_hunk(graft, missing):
    diff = unified(PATH, CORE, CORE.replace("return 5\n", "return LAST\n"))
    assert missing({DIFF: diff}, {PATH: CORE.replace("LAST", "END")}) == ["LAST"]
    assert f"{PATH}, line 22: the change leaves LAST undefined in step_5" in graft("check", NEW).out


def test_a_declared_symbol_that_changed_is_shown_alone(bench, graft, release):
    declarations = "Symbol('vllm.config.model:Model', uses='size')\n"
    bench.add({f"vendor_overrides/{MODEL}": DECLARING + declarations})
    bench.add({DIFF: f"Depends: vllm.core:step_8 vllm.core:step_9\n{fix(1)}"}).pin()
    release({PATH: core(7, 9), MODEL: "class Model:\n    other = 0\n    size = 2\n"})
    found = graft("check", NEW, "--json").json["changed_symbols"]
    assert [(c["symbol"], c["used_by"], c["diff"].split("@@\n")[1]) for c in found] == [
        (f"{NAME}.size", [f"vendor_overrides/{MODEL}"], "-size = 1\n+size = 2\n"),
        ("vllm.core:step_9", [DIFF], " def step_9():\n-    return 9\n+    return 90\n"),
    ]
    for report in (graft("check", NEW).out, graft("check", NEW, "--markdown").out):
        assert ("+    return 90" in report, "return 70" in report) == (True, False)


def test_check_fails_until_apply_would_take_the_release(bench, graft, release):
    bench.add({f"patches/{RELEASE}/fix.patch": fix(5)})
    run = graft("check", release({}))
    assert (run.code, f"this kit is for vLLM {RELEASE}, not {NEW}" in run.out) == (1, True)
    assert f"graft rebase {NEW}" in run.err
    assert "would refuse" in graft("check", NEW, "--markdown").out
    assert [graft(command, NEW).code for command in ("rebase", "check")] == [0, 0]


def test_rebase_stops_until_the_symbol_is_there(bench, graft, release, tmp_path):
    bench.add({DIFF: f"Depends: {NAME}.size\n{adding(IMPORT)}"})
    stop = graft("rebase", release(RENAMED), "--json").json["stop"]
    assert stop["files"] == [f".graft-rebase/{PATH}", ".graft-rebase/depends"]
    for name in stop["files"]:
        assert NAME in graft("rebase", "--continue").err
        (bench.kit / name).write_text((bench.kit / name).read_text().replace("Model", "Network"))
    assert [graft(*words).code for words in (["rebase", "--continue"], ["check", NEW])] == [0, 0]
    (diff,) = read_kit(bench.kit).changes_for(NEW)
    assert diff.header.depends == ("vllm.config.model:Network.size",)
    assert "Network" in (applied(bench.kit, tmp_path / "new", NEW, RENAMED) / PATH).read_text()


def test_rebase_lets_a_later_change_supply_a_symbol(bench, graft, release):
    supply = unified(MODEL, STOCK[MODEL], STOCK[MODEL] + "OURS = 1\n")
    bench.add({DIFF: adding("from vllm.config.model import OURS"), "patches/z.patch": supply})
    assert graft("rebase", release({})).code == 0
    write_files(bench.kit, {"patches/z.patch": fix(1)})
    assert graft("check", NEW).code == 1


def test_pin_refuses_an_override_that_lacks_a_symbol(bench, graft):
    before = fingerprint(bench.add({OVERRIDE: f"{EXTENDING}print(step_99)\n"}).kit)
    run = graft("pin")
    assert (run.code, "vllm.core:step_99" in run.err, fingerprint(bench.kit)) == (1, True, before)
