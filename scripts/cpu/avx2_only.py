"""Makes vLLM's CPU back end take its AVX2 paths on every CPU. A .pth file imports it at start-up.

Only the AVX2 extension is built. Where torch reports AVX-512 or AMX, vLLM would look for another
extension, and call operators that this one lacks.
"""

import importlib.machinery
import os
import sys
from collections.abc import Sequence
from types import ModuleType


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        for name in dir(module):
            if name.startswith(("_is_avx512", "_is_amx")):
                setattr(module, name, lambda: False)


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != "torch.cpu" or os.environ.get("VLLM_TARGET_DEVICE") != "cpu":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path, target)
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


sys.meta_path.insert(0, _Finder)
