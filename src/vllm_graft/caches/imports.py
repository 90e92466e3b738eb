"""What a start learns by importing: the bytecode of modules, and the abilities of model classes."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from vllm_graft.runtime import bytecode


def bake_model_info(folder: Path, architectures: Sequence[str]) -> int:
    """vLLM otherwise imports each model class in a process of its own, only to inspect it."""
    from vllm.model_executor.models import registry

    registry._LazyRegisteredModel._get_cache_dir = staticmethod(lambda: folder)
    for architecture in architectures:
        model = registry.ModelRegistry.models[architecture]
        found = registry._ModelInfo.from_model_cls(model.load_model_cls())
        model._save_modelinfo_to_cache(found, model._get_module_hash())
        if model._load_modelinfo_from_cache(model._get_module_hash()) is None:
            raise RuntimeError(f"vLLM could not keep what it found of {architecture} in {folder}")
    return len(architectures)


def bake_bytecode(cache: Path, modules: Sequence[str]) -> int:
    """Of every module imported so far or by these, unless it has a .pyc. Returns how many."""
    for name in modules:
        if importlib.util.find_spec(name.partition(".")[0]):
            importlib.import_module(name)
    specs = [getattr(module, "__dict__", {}).get("__spec__") for module in [*sys.modules.values()]]
    sources = {
        Path(spec.origin)
        for spec in filter(None, specs)
        if spec.cached and spec.origin.endswith(".py") and not os.path.exists(spec.cached)
    }
    for source in sources:
        bytecode.store(cache, source)
    return len(sources)
