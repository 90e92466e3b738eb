"""vLLM's graph managers, capturing a target and a speculator whose attention plans lazily.

Each test runs on the CPU with recorded operators for graphs, and on a GPU with CUDA graphs.
On releases that need no change, they run on the stock manager.
"""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.proofs.graph_configs import MAX_REQUESTS, graph_config, run_as_only_rank

pytestmark = [pytest.mark.vllm, pytest.mark.fixed_upstream]

QUERY = 2  # One token and one draft.
MAX_TOKENS = MAX_REQUESTS * QUERY


class LazyMetadata:
    """Like FlashMLA's: the first call launches a kernel that plans, and later calls reuse it."""

    def __init__(self, seq_lens):
        self.seq_lens = seq_lens
        self.plan = seq_lens.float().fill_(float("nan"))
        self.ready = False

    def attend(self, output) -> None:
        """Gives each token the length of its sequence."""
        if not self.ready:
            self.plan.copy_(self.seq_lens)
            self.ready = True
        output.view(-1, QUERY).copy_(self.plan.unsqueeze(1))


@dataclass
class Pass:
    """A call of the speculator: how the state arrived, and where its output went."""

    metadata: LazyMetadata
    was_ready: bool
    output: object


class Rig:
    def __init__(self, device: str):
        import torch
        from vllm.v1.worker.gpu.input_batch import InputBuffers

        self.device = torch.device(device)
        self.config = graph_config(QUERY)
        self.buffers = InputBuffers(MAX_REQUESTS, MAX_TOKENS, self.device)
        self.target_output = torch.zeros(MAX_TOKENS, device=device)
        # One row for each call, made here because a capture may not allocate on the CPU.
        self.draft_outputs = torch.full((6, MAX_TOKENS), torch.nan, device=device)
        self.passes: list[Pass] = []
        self.target = None
        self.built: list[LazyMetadata] = []  # A graph does not keep its tensors alive.
        self.model_state = SimpleNamespace(
            prepare_dummy_inputs=lambda *_: {}, prepare_attn=self.build_metadata
        )
        block_tables = SimpleNamespace(
            cp_size=1, get_dummy_block_tables=lambda _: (), get_dummy_slot_mappings=lambda _: ()
        )
        self.no_cache = (block_tables, [], SimpleNamespace(kv_cache_groups=[]))

    def build_metadata(self, batch, *_, **__):
        self.built.append(LazyMetadata(batch.seq_lens))
        return {"layer": self.built[-1]}

    def target_model(self, input_ids, positions):
        from vllm.forward_context import get_forward_context

        output = self.target_output[: len(input_ids)]
        get_forward_context().attn_metadata["layer"].attend(output)
        return output

    def draft_prefill(self, requests, tokens, attn_metadata, *_):
        metadata, output = attn_metadata["layer"], self.draft_outputs[len(self.passes), :tokens]
        self.passes.append(Pass(metadata, metadata.ready, output))
        metadata.attend(output)

    def capture_after_the_target(self) -> None:
        from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager
        from vllm.v1.worker.gpu.spec_decode.eagle.cudagraph import PrefillEagleCudaGraphManager

        settings = (self.config, self.device, self.config.compilation_config.cudagraph_mode, QUERY)
        self.target = ModelCudaGraphManager(*settings)
        self.draft = PrefillEagleCudaGraphManager(*settings)
        states = self.target.capture(
            self.target_model, self.model_state, self.buffers, None, *self.no_cache
        )
        self.draft.capture(self.draft_prefill, states)

    def capture_alone(self, monkeypatch) -> None:
        import torch
        from vllm.v1.worker.gpu import cudagraph_utils
        from vllm.v1.worker.gpu.spec_decode.autoregressive.cudagraph_utils import (
            SpeculatorCudaGraphManager,
        )

        # With no stream, torch captures on one of its own. No communicator needs the pool.
        monkeypatch.setattr(cudagraph_utils, "current_stream", lambda: None)
        monkeypatch.setattr(cudagraph_utils, "capture_pool", lambda *_: contextlib.nullcontext())
        self.config.model_config = SimpleNamespace(max_model_len=256)
        mode = self.config.compilation_config.cudagraph_mode
        self.draft = SpeculatorCudaGraphManager(
            self.config, self.device, mode, {QUERY: MAX_REQUESTS}
        )
        with torch.inference_mode():
            self.draft.capture(self.draft_prefill, self.model_state, self.buffers, *self.no_cache)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def rig(request, monkeypatch) -> Rig:
    """Captured for 4, 2 and 1 requests, in that order: a warm-up pass, then a capture pass."""
    from vllm.v1.worker.gpu import spec_decode

    from tests.proofs import cuda_graph_stand_in

    run_as_only_rank(monkeypatch)
    if request.param == "cpu":
        cuda_graph_stand_in.install(monkeypatch)
    rig = Rig(request.param)
    if Path(*spec_decode.__path__, "eagle/cudagraph.py").exists():
        rig.capture_after_the_target()
    else:
        rig.capture_alone(monkeypatch)
    return rig


def test_warm_up_reads_a_plan_that_was_computed(rig):
    outputs = [warm_up.output.tolist() for warm_up in rig.passes[::2]]
    assert outputs == [[QUERY] * (requests * QUERY) for requests in (4, 2, 1)]


def test_each_pass_has_a_state_of_its_own(rig):
    assert len({id(each.metadata) for each in rig.passes}) == 6
    assert not any(each.was_ready for each in rig.passes)


def test_replay_follows_the_lengths_of_each_step(rig):
    import torch

    captures = {len(each.output): each.output for each in rig.passes[1::2]}
    assert all(output.isnan().all() for output in captures.values()), "a capture ran its kernels"
    graphs = {descriptor.num_reqs: descriptor for descriptor in rig.draft.graphs}
    # A 0 is a padded row: the third step replays the first one's graph with fewer requests.
    for lengths in ([9, 30, 4, 17], [11, 32], [13, 34, 6, 0], [15]):
        descriptor = graphs[len(lengths)]
        expected = [length for length in lengths for _ in range(QUERY)]
        with torch.inference_mode():
            rig.buffers.seq_lens[: len(lengths)] = torch.tensor(lengths)
            if rig.target:
                assert rig.target.run_fullgraph(descriptor).tolist() == expected
            rig.draft.run_fullgraph(descriptor)
        assert captures[descriptor.num_tokens].tolist() == expected
