"""Error bounds. They follow from BF16's 8 bits of precision, not from what the kernels reach."""

import torch

ONE_ROUNDING = 2**-8


def assert_rows_close(result, reference, roundings=1):
    """Each row may be off by so many roundings to BF16, relative to that row's size."""
    assert result.shape == reference.shape
    error = (result.double() - reference).norm(dim=-1)
    allowed = roundings * ONE_ROUNDING * reference.norm(dim=-1)
    assert (error <= allowed).all(), f"rows are off by {(error / allowed).max():.2f} of the bound"


def captured(function):
    """Returns a CUDA graph of the function, and the result that each replay refills."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result
