"""Overrides and their pins."""

import hashlib

import pytest

from tests.install.sites import CORE, FIX, FIXED_CORE, RELEASE
from tests.kit.builders import EXTENDING_OVERRIDE, write_files

OVERRIDE = "vendor_overrides/vllm/core.py"
PIN = f"{RELEASE} vllm/core.py sha256:{hashlib.sha256(CORE.encode()).hexdigest()}\n"


def test_an_override_needs_a_pin(bench):
    (problem,) = bench.add({OVERRIDE: "A = 1\n"}).refusal().problems
    assert "graft pin" in problem.hint
    bench.pin()
    bench.apply()
    assert bench.read("vllm/core.py") == "A = 1\n"


def test_a_new_module_needs_no_pin(bench):
    bench.add({"vendor_overrides/vllm/new.py": "A = 1\n"}).apply()
    assert bench.read("vllm/new.py") == "A = 1\n"
    assert bench.pin() == []


def test_an_override_whose_stock_file_changed_is_refused_until_pinned_again(bench):
    bench.add({OVERRIDE: EXTENDING_OVERRIDE}).pin()
    write_files(bench.site, {"vllm/core.py": FIXED_CORE})
    assert "stock file has changed" in str(bench.refusal())
    assert [pinned.state for pinned in bench.pin()] == ["updated"]
    assert bench.apply().changed


def test_pin_records_the_stock_file_in_a_patched_tree(bench):
    bench.add({"patches/fix.patch": FIX}).apply()
    bench.add({OVERRIDE: EXTENDING_OVERRIDE}).pin()
    assert (bench.kit / "graft.lock").read_text().endswith(PIN)


def test_pin_drops_unused_pins_of_this_release_alone(bench):
    other = PIN.replace(RELEASE, "0.9.0")
    (pinned,) = bench.add({"graft.lock": PIN + other}).pin()
    assert pinned.state == "removed"
    assert (bench.kit / "graft.lock").read_text().splitlines(keepends=True)[1:] == [other]


def test_a_diff_lands_on_the_kept_file_of_an_extending_override(bench):
    bench.add({OVERRIDE: EXTENDING_OVERRIDE, "graft.lock": PIN, "patches/a.patch": FIX}).apply()
    assert bench.read("vllm/core.py") == EXTENDING_OVERRIDE
    assert bench.read("vllm/core.stock.py") == FIXED_CORE


def test_a_diff_lands_on_a_whole_file_override_because_that_is_what_runs(bench):
    bench.add({OVERRIDE: CORE + "A = 1\n", "graft.lock": PIN, "patches/a.patch": FIX}).apply()
    assert bench.read("vllm/core.py") == FIXED_CORE + "A = 1\n"


@pytest.mark.parametrize(
    ("path", "content", "cause"),
    [
        ("config.py", "A = 1\n", "would import vllm/config/__init__.py"),
        ("core/__init__.py", "A = 1\n", "would hide the module vllm/core.py"),
        ("core/part.py", "A = 1\n", "would import vllm/core.py"),
        ("model.py", EXTENDING_OVERRIDE, "moved to vllm/config/model.py"),
        ("new.py", "def (\n", "does not compile"),
    ],
)
def test_an_override_that_could_never_run_is_refused(bench, path, content, cause):
    assert cause in str(bench.add({f"vendor_overrides/vllm/{path}": content}).refusal())


def test_a_shared_override_whose_target_left_does_not_become_a_new_module(bench):
    old_pin = f"0.9.0 vllm/model.py sha256:{'0' * 64}\n"
    bench.add({"vendor_overrides/vllm/model.py": "A = 1\n", "graft.lock": old_pin})
    assert "moved to vllm/config/model.py" in str(bench.refusal())
    assert "moved to vllm/config/model.py" in str(bench.refusal("pin"))
