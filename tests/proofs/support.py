"""What the proofs of vLLM's kernels share. Without a GPU, Triton interprets the kernels."""

import importlib.metadata
from pathlib import Path

import pytest

from scripts.harness import host
from vllm_graft.kit import Diff, read_kit
from vllm_graft.kit.releases import release_of

torch = pytest.importorskip("torch")
pytest.importorskip("vllm")

DEVICE = "cpu" if host.device() == "cpu" else "cuda"

cpu_only = pytest.mark.skipif(
    DEVICE != "cpu", reason="missing hardware: a machine without a GPU, for vLLM's CPU back end"
)


def kernel_proof(*releases: str):
    """The marks of a module that runs vLLM's kernels. One that holds a proof names no release."""
    return [pytest.mark.vllm(*releases), pytest.mark.usefixtures("poisoned_device")]


def changed_module(name: str):
    """The module of this name that our diffs edit, wherever this release keeps it."""
    kit = read_kit(Path(__file__).parents[2])
    changes = kit.changes_for(release_of(importlib.metadata.version("vllm")))
    paths = {edit.new_name for c in changes if isinstance(c, Diff) for edit in c.edits()}
    (path,) = (path for path in paths if path and path.endswith(f"/{name}.py"))
    return importlib.import_module(path.removeprefix("b/").removesuffix(".py").replace("/", "."))


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def starts(lengths):
    """Where each row's tokens start, and where the last row's end."""
    return ints([0, *lengths]).cumsum(0, dtype=torch.int32)
