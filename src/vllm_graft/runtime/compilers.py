"""Shows the install's caches to the compilers in a vLLM process.

A shipped cache is only ever read. Each compiler looks in its own cache first, and writes there.
"""

import functools
import logging
import os
import shutil
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from . import bytecode
from .caches import (
    DEEP_GEMM,
    FLASHINFER,
    FLASHINFER_LIBRARIES,
    INDUCTOR,
    MODEL_INFO,
    TRITON,
    VLLM,
    Gpu,
    find_caches,
    objection,
    shortfall,
    this_gpu,
)
from .hooks import after_import, around
from .identity import SITE, installed_kit
from .seam import Symbol

_MODEL = Symbol(
    "vllm.model_executor.models.registry:_LazyRegisteredModel",
    wraps="_load_modelinfo_from_cache",
    uses="_get_cache_dir _get_cache_filename",
    since="0.22.1",
)
_GPU_WORKER = Symbol("vllm.v1.worker.gpu_worker", wraps="init_worker_distributed_environment")
_ENVS = Symbol("vllm.envs", uses="VLLM_CACHE_ROOT")
_logger = logging.getLogger("vllm.graft")


def extend_registry(_loaded: object = None) -> None:
    _MODEL.wrap_on_import(_load_modelinfo_from_cache=_load_model_info)


def extend_gpu_worker(_loaded: object = None) -> None:
    # By then the worker has chosen its GPU, and has compiled nothing.
    _GPU_WORKER.wrap_on_import(init_worker_distributed_environment=_show_caches_first)


def show_bytecode() -> None:
    bytecode.read_from([cache for cache in find_caches(SITE) if not _objection(cache, None)])


def _objection(cache: Path, gpu: Gpu | None) -> str | None:
    kit = installed_kit()
    return objection(cache, kit.digest, kit.release, gpu)


def _load_model_info(stock: Callable[..., Any], model: Any, module_hash: str) -> Any:
    found = stock(model, module_hash)
    for cache in find_caches(SITE):
        if found is None and not _objection(cache, this_gpu()):
            moved = SimpleNamespace(
                **vars(model),
                _get_cache_dir=functools.partial(Path, cache, MODEL_INFO),
                _get_cache_filename=model._get_cache_filename,
            )
            found = stock(moved, module_hash)
    return found


def _show_caches_first(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    show_caches()
    return stock(*args, **kwargs)


@functools.cache
def show_caches() -> None:
    usable = []
    for cache in find_caches(SITE):
        if reason := _objection(cache, this_gpu()):
            _logger.warning("graft: the compile cache %s is not used: %s", cache, reason)
        else:
            _logger.info("graft: using the compile cache %s", cache)
            usable.append(cache)
            _warn_of_other_multiprocessors(cache)
    ways: dict[str, Callable[[Sequence[Path]], None]] = {
        TRITON: _show_triton,
        DEEP_GEMM: _show_deep_gemm,
        FLASHINFER_LIBRARIES: _show_flashinfer_libraries,
        VLLM: functools.partial(_copy, _vllm_folder),
        FLASHINFER: functools.partial(_copy, _flashinfer_folder),
        INDUCTOR: functools.partial(_copy, _inductor_folder),
    }
    for part, show in ways.items():
        if folders := [cache / part for cache in usable if (cache / part).is_dir()]:
            show(folders)


def _warn_of_other_multiprocessors(cache: Path) -> None:
    import torch

    if not torch.cuda.is_initialized():
        return
    if reason := shortfall(cache, torch.cuda.get_device_properties(None).multi_processor_count):
        _logger.warning(
            "graft: the DeepGEMM kernels in %s do not serve this GPU: %s. DeepGEMM will compile "
            "its own for some minutes, unless `graft warm` has kept them",
            cache,
            reason,
        )


def _show_triton(folders: Sequence[Path]) -> None:
    from triton import knobs
    from triton.runtime.cache import FileCacheManager

    if knobs.cache.manager_class:
        _logger.info("graft: Triton has a cache manager of its own, so its kernels come from there")
        return

    class Layered(FileCacheManager):  # type: ignore[misc]
        def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
            super().__init__(key, override, dump)
            self.shipped = [] if override or dump else [folder / key for folder in folders]

        def get_file(self, name: str) -> str | None:
            shipped = (str(entry / name) for entry in self.shipped if (entry / name).is_file())
            return super().get_file(name) or next(shipped, None)

        def get_group(self, name: str) -> dict[str, str] | None:
            own: dict[str, str] | None = super().get_group(name)
            # Triton's list of a group holds the absolute paths of where it was compiled.
            listing = f"__grp__{name}"
            for entry in [] if own else self.shipped:
                if (entry / listing).is_file():
                    files = (file for file in entry.iterdir() if file.is_file())
                    return {file.name: str(file) for file in files if file.name != listing}
            return own

    # Assigning to a knob would also put the class in the environment, where it cannot be imported.
    vars(knobs.cache)["manager_class"] = Layered


def _show_deep_gemm(folders: Sequence[Path]) -> None:
    own = os.environ.get("DG_JIT_CACHE_DIR") or str(_vllm_folder() / "deep_gemm")
    # The DeepGEMM that marks its entries like this takes a list, and writes to the first folder.
    listed = [str(folder) for folder in folders if any(folder.glob("cache/*/.committed"))]
    os.environ["DG_JIT_CACHE_DIR"] = ":".join([own, *listed])
    _copy(lambda: Path(own), [folder for folder in folders if str(folder) not in listed])


def _show_flashinfer_libraries(folders: Sequence[Path]) -> None:
    """ninja would build a copied library again, because its commands name other paths."""

    def try_load(stock: Callable[..., Any], spec: Any) -> Any:
        if (prebuilt := stock(spec)) is not None:
            return prebuilt
        place = os.path.relpath(spec.jit_library_path, _flashinfer_folder())
        library = next((folder / place for folder in folders if (folder / place).is_file()), None)
        return library and spec.load(library)

    def extend(core: ModuleType) -> None:
        if hasattr(core, "JitSpecNvcc"):
            around(core.JitSpecNvcc, "try_load", try_load)

    after_import("flashinfer.jit.core", extend)


def _copy(destination: Callable[[], Path], folders: Sequence[Path]) -> None:
    """For compilers that write beside what they read. Other workers may be doing the same."""
    try:
        for folder in folders:
            root = destination()
            for source in filter(Path.is_file, folder.rglob("*")):
                target = root / source.relative_to(folder)
                if not target.exists():
                    target.parent.mkdir(parents=True, exist_ok=True)
                    partial = target.with_name(f".{uuid.uuid4().hex}")
                    shutil.copyfile(source, partial)
                    partial.replace(target)
    except OSError as error:
        _logger.warning("graft: a compile cache could not be copied: %s", error)


def _vllm_folder() -> Path:
    return Path(_ENVS.value.VLLM_CACHE_ROOT)


def _flashinfer_folder() -> Path:
    return Path(os.environ.get("FLASHINFER_WORKSPACE_BASE") or Path.home(), ".cache/flashinfer")


def _inductor_folder() -> Path:
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    return Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or default_cache_dir())
