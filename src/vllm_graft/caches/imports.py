"""What a start learns by importing: the bytecode of modules, and the abilities of model classes."""

import functools
import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from vllm_graft.caches.processes import in_processes
from vllm_graft.runtime import bytecode

_BYTECODE_BYTES = 64 * 10**6  # What the rest leaves of the 100 MB that our layers may take.
_BYTES_PER_FILE_IN_A_LAYER = 768
_BATCH = 500  # Modules between looks at the size.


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


def bake_bytecode(cache: Path, modules: Sequence[str]) -> tuple[int, int]:
    """Of what is imported by then. Returns how many modules fitted, and how many had no .pyc."""
    for name in modules:
        importlib.import_module(name)
    specs = [getattr(module, "__dict__", {}).get("__spec__") for module in [*sys.modules.values()]]
    sources = dict.fromkeys(
        Path(spec.origin)
        for spec in filter(None, specs)
        if spec.cached and spec.origin.endswith(".py") and not os.path.exists(spec.cached)
    )
    used, waiting = 0, list(sources)
    while waiting and used < _BYTECODE_BYTES:
        batch, waiting = waiting[:_BATCH], waiting[_BATCH:]
        sizes = in_processes(functools.partial(bytecode.store, cache), batch)
        used += sum(sizes) + len(batch) * _BYTES_PER_FILE_IN_A_LAYER
    return len(sources) - len(waiting), len(sources)
