"""What a declaration hands over, and what is said when its symbol is gone."""

import sys
from types import ModuleType

import pytest

from vllm_graft.runtime import seam
from vllm_graft.runtime.seam import Gone, Symbol


@pytest.fixture
def module(monkeypatch):
    module = ModuleType("stock_module")
    source = "class Layer:\n def run(self, x): return x\n @staticmethod\n def size(): return 1"
    exec(source, vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


def test_a_symbol_is_found_under_another_releases_name(module, monkeypatch):
    monkeypatch.setitem(seam.OTHER_NAMES, "new_module:Block", ("stock_module:Layer",))
    assert Symbol("new_module:Block").is_type_of(module.Layer())
    assert Symbol("new_module:Block.size")() == 1
    assert not Symbol("new_module:Block").is_type_of(type("Layer", (module.Layer,), {})())


def test_a_function_is_wrapped_once_and_only_if_it_is_declared(module):
    def double(stock, *args):
        return 2 * stock(*args)

    layer = Symbol("stock_module:Layer", wraps="run size")
    for _ in range(2):
        layer.wrap(run=double, size=double)
    assert (module.Layer().run(3), module.Layer().size()) == (6, 2)
    with pytest.raises(TypeError, match="does not declare that it wraps __init__"):
        layer.wrap(__init__=double)


def test_nothing_is_wrapped_if_one_target_is_gone(module):
    with pytest.raises(Gone, match=r"this vLLM has no stock_module:Layer\.walk"):
        Symbol("stock_module:Layer", wraps="run walk").wrap(run=print, walk=print)
    assert module.Layer().run(3) == 3


@pytest.mark.vllm
def test_a_hook_whose_target_is_gone_is_reported_and_refused(monkeypatch):
    from vllm._graft import kernels
    from vllm.distributed import parallel_state

    monkeypatch.setattr(kernels, "_outcomes", [])
    assert kernels.report_lost_hooks() == []
    monkeypatch.delattr(parallel_state, "init_world_group")
    monkeypatch.setenv("VLLM_GRAFT_KERNELS", "1")
    (outcome,) = kernels.report_lost_hooks()
    assert outcome["detail"].endswith("no vllm.distributed.parallel_state:init_world_group")
    monkeypatch.setenv("VLLM_GRAFT_KERNELS", "require")
    with pytest.raises(kernels.KernelsRequired, match="init_world_group"):
        kernels.report_lost_hooks()
