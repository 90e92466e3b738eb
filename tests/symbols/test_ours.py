"""No declaration of our own package escapes the reader."""

import pytest

from vllm_graft.kit import read_kit, shipped_kit
from vllm_graft.kit.reader import PACKAGE_DIR
from vllm_graft.symbols.ours import adapter_needs, modules_named, runtime_needs

OVERRIDES = read_kit(shipped_kit()).overrides
ATTACHED = [name for o in OVERRIDES for name in modules_named(o.content, o.target)]
SOURCES = [*PACKAGE_DIR.glob("adapters/**/*.py"), *PACKAGE_DIR.glob("runtime/*.py")]


@pytest.fixture(scope="module")
def declarations():
    return [need for need in (*runtime_needs(), *adapter_needs(ATTACHED)) if need.is_declared]


@pytest.mark.parametrize(
    "source", [s for s in SOURCES if s.name != "seam.py"], ids=lambda s: s.stem
)
def test_each_is_reached_from_an_override_and_read(declarations, source):
    path = source.relative_to(PACKAGE_DIR.parent).as_posix()
    assert sum(need.path == path for need in declarations) == source.read_text().count("Symbol(")
