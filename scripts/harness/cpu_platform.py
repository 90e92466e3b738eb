"""Makes VLLM_TARGET_DEVICE=cpu select the CPU on releases before 0.35.0 too.

They go by a `+cpu` suffix on the installed version, which the official wheel lacks. A .pth file
imports this module at start-up, so that it reaches workers whatever VLLM_PLUGINS says. Run as a
script, it installs both in this interpreter.
"""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any


class _AsCpuBuild(SourceFileLoader):
    """Finds and loads `vllm.platforms`."""

    @classmethod
    def find_spec(cls, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        wanted = name == "vllm.platforms" and os.environ.get("VLLM_TARGET_DEVICE") == "cpu"
        spec = PathFinder.find_spec(name, path) if wanted else None
        if spec and spec.origin:
            spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        # A release that reads the variable itself turns Triton off in a `+cpu` build.
        if b"VLLM_TARGET_DEVICE" not in self.get_data(self.path):
            vars(module)["vllm_version_matches_substr"] = lambda suffix: suffix == "cpu"


def _install() -> None:
    import sysconfig
    from pathlib import Path

    copy = Path(sysconfig.get_path("platlib"), "vllm_cpu_platform.py")
    copy.write_bytes(Path(__file__).read_bytes())
    copy.with_suffix(".pth").write_text(f"import {copy.stem}\n")


if __name__ == "__main__":
    _install()
else:
    sys.meta_path.insert(0, _AsCpuBuild)
