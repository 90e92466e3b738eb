"""The compile caches that ship with an install, and which of them this process may use.

The image build imports this file without the rest of its package.
"""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

VARIABLE = "GRAFT_CACHES"
MANIFEST = "manifest.json"
_FORMAT = 1
_FIRST_BAKED_FOR = 132  # Multiprocessors, in a baked cache whose manifest does not say.

# The parts of a cache. The first four are read in place.
TRITON, DEEP_GEMM, MODEL_INFO = "triton", "deep_gemm", "modelinfos"
FLASHINFER_LIBRARIES = "flashinfer_libraries"
VLLM, FLASHINFER, INDUCTOR = "vllm", "flashinfer", "inductor"


@dataclass(frozen=True)
class Gpu:
    """Without a name: any GPU of this compute capability."""

    capability: str
    name: str = ""

    def __str__(self) -> str:
        return self.name or f"compute capability {self.capability}"

    def covers(self, other: "Gpu") -> bool:
        return self.capability == other.capability and self.name in ("", other.name)


NO_DEVICE = Gpu("", "no device")


@dataclass(frozen=True)
class Manifest:
    """What a cache was made for. It is written last, so a cache without one is unfinished."""

    kit: str
    release: str
    gpu: Gpu
    multiprocessors: int | None = None
    """What a baked cache's DeepGEMM kernels were chosen for. A warmed one names its card."""

    def seal(self, cache: Path) -> None:
        """Makes the cache readable by every user, then usable."""
        for path in (cache.parent, cache, *cache.rglob("*")):
            readable = 0o555 if path.is_dir() else 0o444
            if (mode := path.stat().st_mode) & readable != readable:
                path.chmod(mode | readable)
        (cache / MANIFEST).write_text(json.dumps({"format": _FORMAT, **asdict(self)}, indent=2))
        (cache / MANIFEST).chmod(0o644)


def caches_folder(site: Path) -> Path | None:
    """Where the install under `site` keeps its caches. None if the operator turned them off."""
    chosen = os.environ.get(VARIABLE)
    if chosen is None:
        return site / "vllm-graft-caches"
    return None if chosen in ("", "0") else Path(chosen).absolute()


def find_caches(site: Path) -> list[Path]:
    folder = caches_folder(site)
    try:
        return sorted(filter(Path.is_dir, folder.iterdir())) if folder else []
    except OSError:
        return []


def size_of(cache: Path) -> int:
    return sum(path.stat().st_size for path in cache.rglob("*") if path.is_file())


def objection(cache: Path, kit: str, release: str, gpu: Gpu | None) -> str | None:
    """Why the cache must not be used. No `gpu` stands for a use in which the GPU has no part."""
    try:
        fields = json.loads((cache / MANIFEST).read_bytes())
        if fields["format"] != _FORMAT:
            return f"it has the format {fields['format']}"
        made = Manifest(fields["kit"], fields["release"], Gpu(**fields["gpu"]))
    except (OSError, ValueError, LookupError, TypeError) as error:
        return f"its manifest cannot be read ({error})"
    if made.release != release:
        return f"it was made for vLLM {made.release}"
    if made.kit != kit:
        return f"it was made for the kit {made.kit}"
    if gpu and not made.gpu.covers(gpu):
        return f"it was made for {made.gpu}, and this is {gpu}"
    return None


def shortfall(cache: Path, multiprocessors: int) -> str | None:
    """Why a usable cache's DeepGEMM kernels are not those that this card will ask for."""
    fields = json.loads((cache / MANIFEST).read_bytes())
    made_for = fields.get("multiprocessors") or _FIRST_BAKED_FOR
    if fields["gpu"].get("name") or made_for == multiprocessors or not (cache / DEEP_GEMM).is_dir():
        return None
    return f"they are for {made_for} multiprocessors, and this GPU has {multiprocessors}"


def this_gpu() -> Gpu:
    """A worker's own GPU. Any other process gets the first one, without initialising CUDA."""
    import torch
    from vllm.platforms import current_platform

    if torch.cuda.is_initialized():
        capability, name = torch.cuda.get_device_capability(), torch.cuda.get_device_name()
    elif current_platform.is_cuda_alike() and current_platform.device_count():
        capability = current_platform.get_device_capability() or ()
        name = current_platform.get_device_name()
    else:
        return Gpu("", "CPU") if current_platform.is_cpu() else NO_DEVICE
    return Gpu(".".join(map(str, capability)), name)
