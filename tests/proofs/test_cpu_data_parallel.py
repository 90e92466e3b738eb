"""The collectives of data-parallel MoE, between two real CPU communicators."""

import multiprocessing

import pytest

from tests.proofs.support import cpu_only, torch

pytestmark = [pytest.mark.vllm, cpu_only]

COMMUNICATOR = "vllm.distributed.device_communicators.cpu_communicator"
# The ranks' sizes as they are passed, as they are, and the dimension that they measure.
CASES = [([3, 1], [3, 1], 0), ([0, 2], [0, 2], 0), (None, [2, 2], 0), ([1, 2], [1, 2], 1)]


def tokens(rank: int, count: int, dim: int):
    return (torch.arange(count * 4).view(count, 4) + 16 * rank).movedim(0, dim).bfloat16()


def exchange(rank: int, store: str) -> list | str:
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    group = torch.distributed.group.WORLD
    communicator = CpuCommunicator(group, device_group=group, unique_name="dp:0")
    results = []
    try:
        for sizes, counts, dim in CASES:
            own = tokens(rank, counts[rank], dim)
            floats, ids = communicator.all_gatherv([own, own.int()], dim, sizes)
            share = communicator.reduce_scatterv(floats, dim, sizes)
            results.append([tensor.tolist() for tensor in (floats, ids, share)])
    except NotImplementedError:
        return "the communicator lacks a collective"
    torch.distributed.barrier()
    return results


def test_ranks_exchange_unequal_batches(tmp_path):
    # The ranks are forked from one fresh process, so they share its imports and no threads.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([COMMUNICATOR])
    with context.Pool(2) as pool:
        work = [(rank, str(tmp_path / "store")) for rank in range(2)]
        answers = pool.starmap_async(exchange, work, chunksize=1).get(timeout=300)

    for rank, answer in enumerate(answers):
        expected = []
        for _, counts, dim in CASES:
            parts = [tokens(source, count, dim) for source, count in enumerate(counts)]
            gathered = torch.cat(parts, dim).tolist()
            expected.append([gathered, gathered, (2 * parts[rank]).tolist()])
        assert answer == expected
