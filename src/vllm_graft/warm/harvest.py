"""Points the compilers at empty folders, and takes from there what another machine can use."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from vllm_graft.runtime import caches

# The rest of vLLM's folder describes the machine, such as which of its GPUs reach each other.
_OF_VLLM = ("torch_compile_cache", "flashinfer_autotune_cache")


def variables(scratch: Path) -> dict[str, str]:
    return {
        "TRITON_CACHE_DIR": str(scratch / caches.TRITON),
        "TRITON_STORE_BINARY_ONLY": "1",
        "DG_JIT_CACHE_DIR": str(scratch / caches.DEEP_GEMM),
        "VLLM_CACHE_ROOT": str(scratch / caches.VLLM),
        "VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR": "",
        "FLASHINFER_WORKSPACE_BASE": str(scratch / caches.FLASHINFER),
        "TORCHINDUCTOR_CACHE_DIR": str(scratch / caches.INDUCTOR),
    }


def harvest(scratch: Path, cache: Path) -> None:
    cache.mkdir(exist_ok=True)
    for source, place in _kept(scratch):
        (cache / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, cache / place)


def _kept(scratch: Path) -> Iterator[tuple[Path, Path]]:
    """Each file that is worth keeping, and its place in a cache."""
    for part in (caches.TRITON, f"{caches.DEEP_GEMM}/cache", caches.INDUCTOR):
        yield from _files(scratch / part, part)
    for name in _OF_VLLM:
        yield from _files(scratch / caches.VLLM / name, f"{caches.VLLM}/{name}")
    yield from _files(scratch / caches.VLLM / caches.MODEL_INFO, caches.MODEL_INFO)
    for file, place in _files(scratch / caches.FLASHINFER / ".cache/flashinfer", ""):
        if (file.parent / "build.ninja").exists():
            if file.suffix == ".so":
                yield file, caches.FLASHINFER_LIBRARIES / place
        elif "generated" not in place.parts and file.suffix != ".log":
            yield file, caches.FLASHINFER / place


def _files(folder: Path, part: str) -> Iterator[tuple[Path, Path]]:
    for file in folder.rglob("*"):
        if file.is_file() and file.suffix != ".lock":
            yield file, part / file.relative_to(folder)
