"""What the proofs of vLLM's kernels share. Without a GPU, Triton interprets the kernels."""

import pytest

from scripts.harness import host

torch = pytest.importorskip("torch")
pytest.importorskip("vllm")

DEVICE = "cpu" if host.device() == "cpu" else "cuda"

cpu_only = pytest.mark.skipif(
    DEVICE != "cpu", reason="missing hardware: a machine without a GPU, for vLLM's CPU back end"
)


def kernel_proof(*releases: str):
    """The marks of a module that runs vLLM's kernels. One that holds a proof names no release."""
    return [pytest.mark.vllm(*releases), pytest.mark.usefixtures("poisoned_device")]


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def starts(lengths):
    """Where each row's tokens start, and where the last row's end."""
    return ints([0, *lengths]).cumsum(0, dtype=torch.int32)
