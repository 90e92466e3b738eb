"""Real ranks of vLLM on the CPU, each a fork of this process, joined by Gloo."""

import gc
import multiprocessing
import sys
import traceback
from types import SimpleNamespace

import torch
from vllm import distributed
from vllm.config import set_current_vllm_config

from scripts.harness import inputs
from tests.proofs import deep_ep_stand_in

_TIMEOUT = 600


def on_each_rank(config, folder, work):
    """What `work()` returns on each rank. The patches that a rank makes end with its process."""
    parallel = config.parallel_config
    count = parallel.data_parallel_size * parallel.tensor_parallel_size
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=_run, args=(config, folder, work, n, count)) for n in range(count)]
    gc.freeze()  # A fork that collected an old Gloo group would wait for threads that it lacks.
    try:
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(_TIMEOUT)
    finally:
        gc.unfreeze()
        for rank in ranks:
            rank.kill()
    failures = "\n".join(path.read_text() for path in sorted(folder.glob("*.error")))
    assert [rank.exitcode for rank in ranks] == [0] * count, failures
    return [torch.load(folder / f"{rank}.result") for rank in range(count)]


def _run(config, folder, work, rank, count):
    torch.set_num_threads(1)  # The parent's threads are not in this process.
    parallel = config.parallel_config
    parallel.data_parallel_rank, own = divmod(rank, parallel.tensor_parallel_size)
    parallel.data_parallel_index = parallel.data_parallel_rank
    store = f"file://{folder}/store"
    try:
        torch.distributed.init_process_group("gloo", store, world_size=count, rank=rank)
        with set_current_vllm_config(config), torch.no_grad():
            size = parallel.tensor_parallel_size
            distributed.init_distributed_environment(size, own, store, own, "gloo")
            distributed.initialize_model_parallel(size)
            torch.save(work(), folder / f"{rank}.result")
        torch.distributed.barrier()
    except BaseException:
        (folder / f"{rank}.error").write_text(traceback.format_exc(limit=-6))
        raise


def stand_in_for_cuda(monkeypatch):
    """For the two kernels of stock that run before the experts, and NCCL's way with FP8."""
    from vllm import _custom_ops
    from vllm.model_executor.layers.fused_moe import utils

    def topk_softmax(shares, chosen, _, logits, renormalize, is_padding=None):
        best = logits.float().topk(chosen.shape[1])
        shares.copy_(best.values.softmax(-1))
        chosen.copy_(
            best.indices if is_padding is None else best.indices.where(~is_padding[:, None], -1)
        )

    def all_gather(parts, own, stock=torch.distributed.all_gather, **options):
        return stock([part.view(torch.uint8) for part in parts], own.view(torch.uint8), **options)

    monkeypatch.setattr(torch.distributed, "all_gather", all_gather)
    monkeypatch.setattr(_custom_ops, "topk_softmax", topk_softmax)
    monkeypatch.setattr(utils, "per_token_group_quant_fp8", lambda x, *_, **__: inputs.quantized(x))


class DeepEpBuffer(deep_ep_stand_in.Buffer):
    """DeepEP's high-throughput layout, carried by Gloo.

    A rank gets, in order of their source, the tokens that chose any of its experts. Their choices
    are local indices, with -1 and no weight for other ranks' experts. Combining adds, unweighted.
    """

    capture = None
    _DONE = SimpleNamespace(event=None)

    def __init__(self, group):
        super().__init__(group.world_size)
        self.group, self.received = group, []

    def get_dispatch_layout(self, topk_idx, num_experts, **_):
        self.local = num_experts // self.group_size
        in_rank = ((topk_idx // self.local)[..., None] == torch.arange(self.group_size)).any(1)
        return in_rank.sum(0), None, None, in_rank, None

    def dispatch(self, x, *, is_token_in_rank, topk_idx, topk_weights, **_):
        rank, parts = self.group.rank_in_group, x if isinstance(x, tuple) else (x,)
        wanted = self._gather(is_token_in_rank)
        *parts, chosen, shares = (
            torch.cat(self._gather(part))[torch.cat(wanted)[:, rank]]
            for part in (*(part.float() for part in parts), topk_idx, topk_weights)
        )
        chosen = (chosen - rank * self.local).where(chosen // self.local == rank, -1)
        counts = chosen[chosen >= 0].bincount(minlength=self.local).tolist()
        x = (parts[0].to(x[0].dtype), parts[1]) if isinstance(x, tuple) else parts[0].to(x.dtype)
        self.received.append(len(chosen))
        return x, chosen, shares * (chosen >= 0), counts, wanted, self._DONE

    def combine(self, x, handle, **_):
        wanted = torch.cat(handle)
        total = torch.zeros(len(wanted), x.shape[1])
        for rank, rows in enumerate(self._gather(x)):
            total[wanted[:, rank]] += rows
        own = total.split([len(tokens) for tokens in handle])[self.group.rank_in_group]
        return own.to(x.dtype), None, self._DONE

    def _gather(self, tensor):
        tensors = [None] * self.group_size
        torch.distributed.all_gather_object(tensors, tensor.clone(), self.group.cpu_group)
        return tensors


def use_deep_ep(config):
    """Call it in a rank, before the layers are built. Returns the rank's buffer."""
    from vllm.model_executor.layers.fused_moe import all2all_utils

    sys.modules["deep_ep"] = SimpleNamespace(
        Buffer=DeepEpBuffer, Config=deep_ep_stand_in.Config, EventOverlap=SimpleNamespace
    )
    from vllm.model_executor.layers.fused_moe.prepare_finalize import deepep_ht

    all2all_utils.DeepEPHTPrepareAndFinalize = deepep_ht.DeepEPHTPrepareAndFinalize
    config.parallel_config.all2all_backend = "deepep_high_throughput"
    buffer = DeepEpBuffer(distributed.get_ep_group())
    all2all_utils.get_ep_all2all_manager().get_handle = lambda _: buffer
    return buffer
