import importlib.util

import pytest

MOVED = ["accuracy", "cases", "engine", "geometry", "inputs", "standalone", "timing", "worker"]


@pytest.mark.parametrize("name", MOVED)
def test_a_module_that_moved_to_the_harness_keeps_its_first_name(name):
    first = importlib.util.find_spec(f"benchmarks.{name}")
    assert first.origin == importlib.util.find_spec(f"scripts.harness.{name}").origin
