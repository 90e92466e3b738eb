"""Our kit against the wheel of its newest release, with symbols taken away. It stays cached."""

import json
import re
import zipfile

import pytest

from vllm_graft.authoring.check import check
from vllm_graft.authoring.stock import Release
from vllm_graft.cli import main
from vllm_graft.install.tree import File, Overlay
from vllm_graft.kit import read_kit, shipped_kit
from vllm_graft.kit.releases import precedence
from vllm_graft.runtime.seam import Symbol
from vllm_graft.symbols import seam
from vllm_graft.symbols.gaps import unmet
from vllm_graft.symbols.index import Index
from vllm_graft.symbols.ours import runtime_needs
from vllm_graft.symbols.syntax import collector_paused

pytestmark = pytest.mark.network

KIT = read_kit(shipped_kit())
NEWEST = max(KIT.releases, key=precedence)


@pytest.fixture(scope="module")
def release():
    return Release(NEWEST, NEWEST, print)


@pytest.fixture(scope="module")
def needs(release):
    effects = (finding.effect for finding in check(KIT, None, release, print))
    found = [*runtime_needs(), *(need for effect in effects for need in effect.needs)]
    return [n for n in dict.fromkeys(found) if n.is_declared and n.symbol.is_required_on(NEWEST)]


def without(stock, symbol):
    """The tree with the symbol renamed where it is defined, and in each base that has it too."""
    tree, word = Overlay(stock), re.split("[.:]", symbol.name)[-1].encode()
    for _ in range(8):
        for place in Index(tree).find(symbol):
            if not place.module:
                return None
            renamed = re.sub(rb"\b%s\b" % word, word + b"_renamed", place.source)
            tree.changed[place.path] = File(renamed) if place.node else None
    return tree


@pytest.mark.slow
def test_each_declared_symbol_is_missed_by_name(release, needs):
    parts = {part.name: need for need in needs for part in (need.symbol, *need.symbol.members())}
    noticed, unnoticed = [], []
    with collector_paused():
        for name, need in parts.items():
            # None for what a class has from torch or Python, which vLLM cannot rename.
            if tree := without(release.tree, Symbol(name)):
                names = [gap.symbol for gap in unmet([need], Index(tree), NEWEST)]
                (noticed if name in names else unnoticed).append(name)
    assert unnoticed == []
    assert len(noticed) > 0.95 * len(parts) > 100


def test_the_command_names_the_symbol_and_who_wants_it(release, needs, tmp_path, capsys):
    def graft(tree):
        wheel = tmp_path / "vllm.whl"
        with zipfile.ZipFile(wheel, "w") as archive:
            archive.writestr(f"vllm-{NEWEST}.dist-info/METADATA", "")
            for path in (path for path in tree.paths() if path.endswith(".py")):
                archive.writestr(path, tree.read(path).data)
        code = main(["check", str(wheel), "--kit", str(KIT.root), "--json"])
        report = json.loads(capsys.readouterr().out)
        gaps = (
            gap for owner in (report["runtime"], *report["changes"]) for gap in owner["missing"]
        )
        return code, {(gap["symbol"], gap["file"]) for gap in gaps}

    assert graft(release.tree) == (0, set())
    for folder in ("runtime", "adapters"):
        need = next(n for n in needs if f"/{folder}/" in n.path and n.symbol.members())
        member = need.symbol.members()[0]
        code, gaps = graft(without(release.tree, member))
        assert (code, (member.name, need.path) in gaps) == (1, True)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(KIT.releases))
def test_every_release_has_what_the_kit_takes_from_it(name):
    stock = Release(name, name, print).tree
    assert seam.missing_symbols(KIT, stock, name, pytest.fail) == []
