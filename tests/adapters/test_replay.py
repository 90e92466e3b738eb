"""Step replay: when it records, plays and stands aside; and on a GPU, that it changes nothing."""

import dataclasses
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.vllm


@pytest.mark.gpu
@pytest.mark.parametrize(("drafts", "multimodal"), [(0, False), (3, False), (0, True)])
def test_tokens_and_log_probabilities_are_the_same_bits(drafts, multimodal):
    from benchmarks.engine import run_job
    from tests.adapters.replay_job import with_and_without_replay

    result = run_job(with_and_without_replay, "ours", None, drafts=drafts, multimodal=multimodal)
    assert result["still_enabled"]
    assert result["steps_played"] > 60
    assert len({token for token, _ in result["without"][-1]}) > 50
    assert result["with"] == result["without"]


def decode_step(tokens=None, **fields):
    from vllm.v1.core.sched.output import SchedulerOutput

    tokens = tokens or {"a": 1}
    sizes = {"num_scheduled_tokens": tokens, "total_num_scheduled_tokens": sum(tokens.values())}
    return dataclasses.replace(SchedulerOutput.make_empty(), **sizes, **fields)


class Machine:
    """Stands in for the GPU and the runner that needs one. `log` says how each step ran."""

    def __init__(self, monkeypatch):
        import numpy as np
        import torch

        from vllm_graft.adapters.replay import StepReplay

        self.log, self.prefilling, self.graphs, self.recordable = [], False, 1, True
        self.replay = StepReplay(self)
        self.speculator = self.output_copy_stream = None
        self.sampler = SimpleNamespace()
        self.draft_tokens_handler = SimpleNamespace(begin_step=lambda step: None)
        self.req_states = SimpleNamespace(num_computed_tokens_np=np.array([10]))
        self.batch = SimpleNamespace(
            has_structured_output_reqs=True,
            num_reqs=1,
            idx_mapping_np=np.array([0]),
            num_scheduled_tokens=np.array([1]),
            num_computed_tokens_np=np.array([0]),
            seq_lens_cpu_upper_bound=torch.zeros(1, dtype=torch.int32),
        )
        stream = SimpleNamespace(wait_stream=lambda other: None)
        monkeypatch.setattr(torch.accelerator, "current_stream", lambda: stream)

    def update_requests(self, step):
        self.req_states.num_computed_tokens_np += 1

    def execute_model(self, step, intermediate_tensors=None, dummy_run=False):
        from vllm_graft.adapters.tape import Recorder

        Recorder.vllm_graphs_launched += self.graphs
        self.batch.has_prefill = self.prefilling
        self.execute_model_state = SimpleNamespace(input_batch=self.batch)
        self.log.append("s")

    def record(self, call):
        from vllm_graft.adapters.tape import Tape

        if not self.recordable:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = call()
        self.log[-1] = "R"
        return Tape(result, [lambda: self.log.append("p")])

    def run(self, count, step=None, **options):
        self.log.clear()
        for _ in range(count):
            self.replay.execute(Machine.execute_model, self, step or decode_step(), None, **options)
        return "".join(self.log)


@pytest.fixture
def machine(monkeypatch):
    return Machine(monkeypatch)


def test_equal_steps_are_recorded_once_and_played(machine):
    assert machine.run(7) == "ssssRppp"
    assert machine.batch.num_computed_tokens_np == [13]
    assert machine.batch.seq_lens_cpu_upper_bound.tolist() == [14]


@pytest.mark.parametrize(
    "change",
    [
        {"finished_req_ids": {"b"}},
        {"preempted_req_ids": {"b"}},
        {"new_block_ids_to_zero": [5]},
        {"scheduled_spec_decode_tokens": {"a": [-1]}},
        {"has_structured_output_requests": True},
        {"tokens": {"b": 1}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_any_other_step_drops_the_tape(machine, change):
    machine.run(6)
    assert machine.run(1, decode_step(**change)) == "s"
    assert machine.run(5) == "ssssRp"


def test_a_new_block_and_a_dummy_run_drop_the_tape(machine):
    grown = decode_step()
    grown.scheduled_cached_reqs.new_block_ids = [([7], [])]
    for step, options in ((grown, {}), (None, {"dummy_run": True})):
        assert machine.run(5).endswith("Rp")
        assert machine.run(1, step, **options) == "s"


def test_prompt_chunks_large_batches_and_steps_outside_a_full_graph_are_never_recorded(machine):
    assert machine.run(8, decode_step({"a": 17})) == "s" * 8
    machine.prefilling = True
    assert machine.run(8) == "s" * 8
    machine.prefilling, machine.graphs = False, 0
    assert machine.run(8) == "s" * 8


def test_a_failed_recording_is_logged_and_leaves_every_step_to_stock(machine, caplog, monkeypatch):
    import logging

    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    machine.recordable = False
    assert machine.run(12) == "s" * 12
    (record,) = set(caplog.records)
    assert "step replay is off: execute_model cannot be recorded" in record.message
