"""One of two ranks that take scripted steps, with vLLM's own exchanges over a real group."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch

from scripts.harness import host


class Graphs:
    """Stands in for the captured graphs: one for each power of two."""

    def dispatch(self, requests, tokens, *_, **__):
        from vllm.config import CUDAGraphMode
        from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor

        size = 1 << (tokens - 1).bit_length()
        return BatchExecutionDescriptor(CUDAGraphMode.FULL, size, size)


def refuse():
    raise RuntimeError("the capture cannot be wound up")


def run(rank, store):
    """What this rank did in each scene, and the graph's size in each step that it ran or taped."""
    from vllm.distributed import parallel_state
    from vllm.v1.worker.gpu import model_runner

    from tests.adapters.test_replay import Machine, decode_step
    from vllm_graft.adapters.ranks import Ranks

    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    group = parallel_state.GroupCoordinator([[0, 1]], rank, "gloo", use_device_communicator=False)
    parallel_state._DP = parallel_state._TP = group
    patch, sizes = pytest.MonkeyPatch(), []

    class Rank(Machine):
        def execute_model(self, step, *args, **options):
            tokens = step.total_num_scheduled_tokens
            graph, _ = model_runner.dispatch_cg_and_sync_dp(Graphs(), tokens, tokens, 1, 2, rank)
            sizes.append(graph.num_tokens)
            super().execute_model(step, *args, **options)

        def record(self, call):
            if not self.recordable:
                call()  # It fails late, when stock code has asked for the agreement.
                self.log.pop()
            return super().record(call)

    tensor = Machine(patch, Ranks(tensor_parallel=2))
    tensor.recordable = rank == 0
    scenes = {"one tensor-parallel rank cannot record": tensor.run(6)}
    tensor.recordable = True
    scenes["both can again"] = tensor.run(62)[-6:]
    tensor.recordable, tensor.recover = rank == 0, refuse
    tensor.run(5, decode_step({"b": 1}))
    tensor.recordable = True
    scenes["one never can again"] = "".join(set(tensor.run(300)))

    data = Rank(patch, Ranks(data_parallel=2))
    crowd = decode_step(dict.fromkeys("abc", 1))
    script = SimpleNamespace(step=crowd if rank else None, idle={"dummy_run": True} if rank else {})
    scenes["steady"] = data.run(6)
    scenes["the other grows"] = data.run(6, script.step)
    scenes["the other is idle"] = data.run(6, **script.idle)
    data.recordable = rank == 0
    scenes["one data-parallel rank cannot record"] = data.run(6, crowd)
    # A rank that had made one exchange too many or too few would now get the wrong sum.
    total = group.cpu_all_reduce_(torch.full((7, 2), 100, dtype=torch.int32))
    return {"scenes": scenes, "sizes": sorted(set(sizes)), "in step": bool((total == 200).all())}


if __name__ == "__main__":
    host.configure_environment()
    print(json.dumps(run(int(sys.argv[1]), sys.argv[2])))
