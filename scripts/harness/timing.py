"""Times GPU work as a CUDA graph, which is how a server runs it."""

import itertools
import statistics
from collections.abc import Callable

import torch


def graph_microseconds(work: Callable[[], object], replays: int = 9) -> float:
    """The median of so many replays. `work` should read more bytes than L2 holds."""
    work()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        try:
            work()
        finally:
            graph.capture_end()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 2)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    spans = itertools.pairwise(marks[1:])
    return 1000 * statistics.median(float(start.elapsed_time(end)) for start, end in spans)
