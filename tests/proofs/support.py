"""What the proofs of vLLM's kernels share. Without a GPU, Triton interprets the kernels."""

import importlib.metadata

import pytest

from scripts.harness import host

torch = pytest.importorskip("torch")
pytest.importorskip("vllm")

RELEASE = importlib.metadata.version("vllm").partition("+")[0]
DEVICE = "cpu" if host.device() == "cpu" else "cuda"

cpu_only = pytest.mark.skipif(DEVICE != "cpu", reason="concerns vLLM's CPU back end")


def kernel_proof(releases: str):
    """The marks of a module that runs kernels of these releases."""
    return [pytest.mark.vllm(releases), pytest.mark.usefixtures("poisoned_device")]


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def starts(lengths):
    """Where each row's tokens start, and where the last row's end."""
    return ints([0, *lengths]).cumsum(0, dtype=torch.int32)
