"""Changes to a package beside vLLM. pip gets its wheels from a folder."""

import zipfile

import pytest

from tests.authoring.upgrades import NEW, build_wheel, core
from tests.install.sites import CORE, NEIGHBOUR, NEIGHBOUR_FIX, fingerprint, write_neighbour
from tests.kit.builders import EXTENDING_OVERRIDE, unified, write_files

pytestmark = pytest.mark.usefixtures("needs_git")

DECODE, DIFF = "flashinfer/decode.py", "patches/fix.patch"
PINNED = "Requires-Dist: flashinfer-python[cu13]==0.7; platform_machine == 'x86_64'\n"


@pytest.fixture
def upgrade(bench, graft, tmp_path, monkeypatch):
    """Gives the wheel of a vLLM that pins a FlashInfer with these files changed."""
    index = tmp_path / "index"
    index.mkdir()
    monkeypatch.setenv("PIP_FIND_LINKS", str(index))
    write_neighbour(bench.site)

    def publish(version, changed):
        info = f"flashinfer_python-{version}.dist-info"
        metadata = f"Metadata-Version: 2.1\nName: flashinfer-python\nVersion: {version}\n"
        files = {f"{info}/METADATA": metadata, f"{info}/WHEEL": "Wheel-Version: 1.0\n"}
        with zipfile.ZipFile(index / f"flashinfer_python-{version}-py3-none-any.whl", "w") as wheel:
            for name, text in (NEIGHBOUR | changed | files).items():
                wheel.writestr(name, text)

    def wheel(changed, requirements=PINNED):
        publish("0.7", changed)
        return build_wheel(tmp_path / "wheels", NEW, {}, requirements)

    publish("0.6", {})
    publish("0.8", {DECODE: "NOT_THE_PINNED_ONE = 1\n"})
    return wheel


def test_a_diff_is_judged_and_carried_on_the_pinned_version(bench, graft, upgrade):
    bench.add({DIFF: NEIGHBOUR_FIX})
    wheel = upgrade({DECODE: core(5, to="5")})
    (found,) = graft("check", wheel, "--json").json["changes"]
    assert (found["verdict"], found["rebase"]) == ("conflicts", "stop")
    assert graft("rebase", wheel, "--json").json["stop"]["files"] == [f".graft-rebase/{DECODE}"]
    write_files(bench.kit / ".graft-rebase", {DECODE: core(5, to="50")})
    assert [graft(*words).code for words in (["rebase", "--continue"], ["check", wheel])] == [0, 0]
    assert "+    return 550" in (bench.kit / f"patches/{NEW}/fix.patch").read_text()


def test_an_override_has_its_pin_and_its_symbols(bench, graft, upgrade):
    bench.add({f"vendor_overrides/{DECODE}": f"{EXTENDING_OVERRIDE}print(step_5)\n"})
    assert graft("pin").code == 0
    wheel = upgrade({DECODE: CORE.replace("step_5", "five")})
    (found,) = graft("check", wheel, "--json").json["changes"]
    assert [gap["symbol"] for gap in found["missing"]] == ["flashinfer.decode:step_5"]
    graft("rebase", wheel)
    write_files(bench.kit / ".graft-rebase", {DECODE: EXTENDING_OVERRIDE})
    assert [graft(*words).code for words in (["rebase", "--continue"], ["check", wheel])] == [0, 0]
    assert f"{NEW} {DECODE} sha256:" in (bench.kit / "graft.lock").read_text()


def test_a_package_that_the_release_does_not_pin_is_read_from_the_install(bench, graft, upgrade):
    bench.add({DIFF: NEIGHBOUR_FIX})
    report = graft("check", upgrade({}, "Requires-Dist: flashinfer; extra == 'x'\n"), "--json").json
    assert (report["ok"], "pins no flashinfer" in report["warnings"][0]) == (True, True)


def test_capture_takes_the_original_from_the_installed_versions_wheel(bench, graft, upgrade):
    stock = fingerprint(bench.site)
    write_files(bench.site, {DECODE: core(5)})
    assert graft("capture", "fix", "flashinfer").code == 0
    write_files(bench.site, {DECODE: core(5, 9)})
    assert graft("capture", "fix").code == 0
    assert [graft(command).code for command in ("status", "revert")] == [0, 0]
    assert fingerprint(bench.site) == stock
    bench.apply()
    assert bench.read(DECODE) == core(5, 9)


def test_add_recuts_a_diff_from_the_version_that_another_release_pins(
    bench, graft, upgrade, tmp_path
):
    theirs = CORE.replace("step_6", "six")
    diff = unified(DECODE, theirs, theirs.replace("return 5\n", "return 50\n"))
    source = write_files(tmp_path, {"fix.patch": diff}) / "fix.patch"
    assert graft("add", source, "--from", upgrade({DECODE: theirs})).code == 0
    bench.apply()
    assert bench.read(DECODE) == core(5)
