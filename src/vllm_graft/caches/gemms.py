"""Has DeepGEMM itself choose and compile the kernels for every batch size of some projections."""

import os
import shlex
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vllm_graft.caches.processes import in_processes

_BLOCK = 128  # Of the scales.
_SMALLEST_TILE = 16  # In tokens. DeepGEMM's choice depends only on how many tiles a batch fills.

# Tells the version, and gives an empty kernel at once.
_QUICK_NVCC = """\
#!/bin/sh
[ "$1" != --version ] || exec {nvcc} --version
while [ "$1" != --output-file ]; do shift; done
echo >"$2"
"""


class Gemm(NamedTuple):
    tokens: int
    outputs: int
    inputs: int


def bake(folder: Path, largest: Sequence[Gemm]) -> int:
    """Returns how many kernels these need, with fewer tokens too. It compiles the missing ones."""
    import vllm.third_party.deep_gemm  # noqa: F401  Once, for all the processes.

    os.environ["DG_JIT_CACHE_DIR"] = str(folder)
    # DeepGEMM reads its variables once, so the survey needs a process of its own.
    (needed,) = in_processes(_survey, [largest])
    missing = [gemm for entry, gemm in needed.items() if not (folder / "cache" / entry).exists()]
    in_processes(multiply, list(dict.fromkeys(missing)))
    return len(needed)


def _survey(largest: Sequence[Gemm]) -> dict[str, Gemm]:
    """For each entry that the cache should have, a product that asks for it."""
    needed: dict[str, Gemm] = {}
    with tempfile.TemporaryDirectory() as scratch:
        nvcc = Path(scratch, "nvcc")
        nvcc.write_text(_QUICK_NVCC.format(nvcc=shlex.quote(f"{os.environ['CUDA_HOME']}/bin/nvcc")))
        nvcc.chmod(0o755)
        os.environ |= {"DG_JIT_CACHE_DIR": scratch, "DG_JIT_NVCC_COMPILER": str(nvcc)}
        for most, outputs, inputs in largest:
            for tokens in range(_SMALLEST_TILE, most + 1, _SMALLEST_TILE):
                multiply(gemm := Gemm(tokens, outputs, inputs))
                for entry in os.listdir(f"{scratch}/cache"):
                    needed.setdefault(entry, gemm)
    return needed


def multiply(gemm: Gemm) -> None:
    """As in vLLM's warm-up, whose scales by rows also take a kernel that transposes them."""
    import torch

    def blank(rows: int, columns: int, dtype: Any) -> Any:
        return torch.empty(rows, columns, dtype=dtype)

    tokens, outputs, inputs = gemm
    torch.ops.deep_gemm.fp8_fp4_gemm_nt.default.redispatch(
        torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA),
        blank(tokens, inputs, torch.float8_e4m3fn),
        blank(tokens, inputs // _BLOCK, torch.float32),
        blank(outputs, inputs, torch.float8_e4m3fn),
        blank(outputs // _BLOCK, inputs // _BLOCK, torch.float32),
        blank(tokens, outputs, torch.bfloat16),
        disable_ue8m0_cast=True,  # On Hopper, either way takes the same kernels.
    )
