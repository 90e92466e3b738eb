"""Looking for a symbol in sources. Python's own import, run on the same files, is the judge."""

import subprocess
import sys

import pytest

from tests.kit.builders import write_files
from vllm_graft.install.tree import Disk
from vllm_graft.runtime.seam import Symbol
from vllm_graft.symbols.index import Index

FILES = {
    "vllm/__init__.py": """
TABLE = {"Lazy": ".layers.base:Base", "Stale": ".layers.base:Gone"}
def __getattr__(name):
    if name in TABLE:
        module, attribute = TABLE[name].split(":")
        return getattr(__import__("importlib").import_module(module, __name__), attribute)
    raise AttributeError(name)
""",
    "vllm/envs.py": """
from typing import TYPE_CHECKING
if TYPE_CHECKING:
    ANNOUNCED: int = 0
    SERVED: int = 0
variables = {"SERVED": lambda: 1}
def __getattr__(name):
    if name in variables:
        return variables[name]()
    raise AttributeError(name)
""",
    "vllm/layers/__init__.py": """
from . import base
from .listed import *
from .moe import Moe as M
""",
    "vllm/layers/listed.py": "__all__ = ['shown']\nshown = hidden = 1\n",
    "vllm/layers/base.py": """
from abc import ABC
from typing import Generic, TypeVar
class Base(ABC, Generic[TypeVar("T")]):
    class Inner:
        depth = 1
    def __init__(self):
        self.first, self.second = 1, 2
        local = 3
    def forward(self): ...
""",
    "vllm/layers/moe.py": """
import json
from typing import TYPE_CHECKING
from vllm.layers import base
if TYPE_CHECKING:
    from vllm.layers.base import Base as Hinted
try:
    from vllm.layers.base import Base as Guarded
except ImportError:
    Guarded = None
class Moe(base.Base[int]): ...
class Decoder(json.JSONDecoder): ...
Moe.added = 1
Alias = Moe
instance = Moe()
def setup():
    global late
    late = inside = 1
setup()
""",
    "vllm/bare/module.py": "",
}
NAMES = """
    vllm:Lazy.forward vllm:Lazy.backward vllm:Stale vllm:Other vllm.envs:SERVED vllm.envs:ANNOUNCED
    vllm.layers:shown vllm.layers:hidden vllm.layers:M.forward vllm.layers:base.Base.Inner.depth
    vllm.layers.moe:Hinted vllm.layers.moe:Guarded.forward vllm.layers.moe:Guarded.backward
    vllm.layers.moe:Alias.added vllm.layers.moe:Alias.absent vllm.layers.moe:Moe.__init__
    vllm.layers.moe:instance.second vllm.layers.moe:instance.local vllm.layers.moe:Decoder.decode
    vllm.layers.moe:late vllm.layers.moe:inside vllm.layers.moe:json.loads vllm.bare
    vllm.bare.module vllm.bare.other vllm.layers.base.Base
""".split()  # noqa: SIM905
JUDGE = """
import sys
from vllm_graft.runtime.seam import Symbol
print(*(name for name in sys.argv[1:] if Symbol(name).exists))
"""


def test_it_finds_what_python_finds(tmp_path):
    index = Index(Disk(write_files(tmp_path, FILES)))
    judge = [sys.executable, "-c", f"import sys; sys.path[:] = {['', *sys.path]}{JUDGE}", *NAMES]
    present = subprocess.check_output(judge, cwd=tmp_path, text=True).split()
    assert 10 < len(present) < len(NAMES) - 10
    assert [name for name in NAMES if index.find(Symbol(name))] == present


@pytest.mark.parametrize(
    ("name", "is_there"),
    [
        ("vllm.layer:Layer.weight", True),
        ("vllm.layer:Layer.named_modules", True),
        ("vllm.layer:Layer.forward", False),
        ("vllm._C:anything", True),
        ("vllm.circle:name", False),
        ("vllm.newer:anything", True),
    ],
)
def test_what_cannot_be_run_here(tmp_path, name, is_there):
    layer = "class Layer(nn.Module):\n def __init__(self): self.register_buffer('weight', None)\n"
    files = {"vllm/layer.py": f"from torch import nn\n{layer}", "vllm/_C.abi3.so": ""}
    files |= {"vllm/circle.py": "from vllm.circle import name\n", "vllm/newer.py": "new syntax\n"}
    index = Index(Disk(write_files(tmp_path, files)))
    assert bool(index.find(Symbol(name))) == is_there
    assert index.unparsed == ({"vllm/newer.py"} if "newer" in name else set())
