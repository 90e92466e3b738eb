"""Step replay: when it records, plays and stands aside; and on a GPU, that it changes nothing."""

import dataclasses
import functools
import inspect
import sys
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.vllm


@pytest.mark.gpu
@pytest.mark.parametrize(("drafts", "multimodal"), [(0, False), (3, False), (0, True)])
def test_tokens_and_log_probabilities_are_the_same_bits(drafts, multimodal):
    from scripts.harness.engine import run_job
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

    def __init__(self, monkeypatch, ranks=None):
        import numpy as np
        import torch

        self.log, self.prefilling, self.graphs, self.recordable = [], False, 1, True
        self.ranks, self.recoveries = ranks, 0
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

    @functools.cached_property
    def replay(self):
        from vllm_graft.adapters.replay import StepReplay

        return StepReplay(self, self.ranks)

    def update_requests(self, step):
        self.req_states.num_computed_tokens_np += 1

    def execute_model(self, step, intermediate_tensors=None, dummy_run=False):
        if tape := sys.modules.get("vllm_graft.adapters.tape"):  # Stock vLLM has none.
            tape.Recorder.vllm_graphs_launched += self.graphs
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

    def recover(self):
        self.recoveries += 1

    def run(self, count, step=None, **options):
        self.log.clear()
        for _ in range(count):
            self.replay.execute(
                type(self).execute_model, self, step or decode_step(), None, **options
            )
        return "".join(self.log)


@pytest.fixture
def machine(monkeypatch):
    return Machine(monkeypatch)


def test_vllms_runner_stops_running_its_python_for_equal_steps(monkeypatch):
    """The override's proof, through vLLM's class. The two methods' own bodies need a GPU."""
    from vllm.config import VllmConfig
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    bodies = {
        "capture_model": lambda self, *, profile_only: 0,
        "execute_model": lambda self, step, *args: self.execute_model(step),
    }
    for name, body in bodies.items():
        stock = inspect.unwrap(getattr(GPUModelRunner, name))
        monkeypatch.setattr(stock, "__code__", body.__code__)
        monkeypatch.setattr(stock, "__defaults__", None)
    machine = Machine(monkeypatch)
    machine.vllm_config, machine.vocab_size, machine.model_state = VllmConfig(), 8, None
    if replay := sys.modules.get("vllm_graft.adapters.replay"):
        for check in ("binding.check_machine", "binding.check_config", "steady.check_runner"):
            monkeypatch.setattr(f"vllm_graft.adapters.{check}", lambda *_: None)
        monkeypatch.setattr(replay.Recorder, "__init__", lambda *_: None)
        monkeypatch.setattr(replay.Recorder, "record", lambda _, call: machine.record(call))
        monkeypatch.setattr(replay, "report_ready", lambda *_: None)

    GPUModelRunner.capture_model(machine)
    for step in [*[decode_step()] * 4, decode_step(finished_req_ids={"b"})]:
        GPUModelRunner.execute_model(machine, step, None)
    assert "".join(machine.log) == "sRppps"


def test_equal_steps_are_recorded_once_and_played(machine):
    assert machine.run(4) == "sRppp"
    assert machine.batch.num_computed_tokens_np == [13]
    assert machine.batch.seq_lens_cpu_upper_bound.tolist() == [14]


def test_a_step_records_one_call_and_they_are_recorded_in_their_order(machine, monkeypatch):
    monkeypatch.setattr("vllm_graft.adapters.steady.sampling_repeats", lambda *_: True)
    later_calls = [lambda: machine.log.append("s") for _ in range(2)]

    def step():
        machine.run(1)
        for call in later_calls:
            machine.replay.after_execute(call)
        return "".join(machine.log)

    assert [step() for _ in range(5)] == ["sss", "Rpss", "pRps", "ppRp", "ppp"]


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
    assert machine.run(2) == "sRp"


def test_a_larger_batch_and_one_that_has_shrunk_wait_longer_for_their_tape(machine):
    steps = [decode_step(dict.fromkeys(range(requests), 1)) for requests in (4, 12, 3)]
    assert [machine.run(8, step).index("R") for step in steps] == [2, 6, 4]


def test_a_new_block_and_a_dummy_run_drop_the_tape(machine):
    grown = decode_step()
    grown.scheduled_cached_reqs.new_block_ids = [([7], [])]
    for step, options in ((grown, {}), (None, {"dummy_run": True})):
        assert machine.run(2) == "sRp"
        assert machine.run(1, step, **options) == "s"


def test_prompt_chunks_large_batches_and_steps_outside_a_full_graph_are_never_recorded(machine):
    for tokens in ({"a": 33}, dict.fromkeys(range(17), 1)):
        assert machine.run(20, decode_step(tokens)) == "s" * 20
    machine.prefilling = True
    assert machine.run(8) == "s" * 8
    machine.prefilling, machine.graphs = False, 0
    assert machine.run(8) == "s" * 8


def test_a_failed_recording_is_logged_and_tried_again_ever_later(machine, caplog, monkeypatch):
    import logging

    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    machine.recordable = False
    assert machine.run(100) == "s" * 100
    assert machine.recoveries == 2
    assert [record.message.partition("replay ")[2] for record in dict.fromkeys(caplog.records)] == [
        f"could not record execute_model, and tries again after {steps} steps"
        for steps in (64, 128)
    ]
    machine.recordable = True
    assert machine.run(100) == "s" * 93 + "Rppppppp"


@pytest.mark.parametrize("record", ["step", "running requests"])
def test_a_field_that_is_not_known_drops_the_tape_once_it_is_set(machine, record):
    step = decode_step()
    fields = vars(step if record == "step" else step.scheduled_cached_reqs)
    fields["of_a_later_release"] = None
    assert machine.run(3, step) == "sRpp"
    fields["of_a_later_release"] = [7]
    assert machine.run(6, step) == "s" * 6


@pytest.mark.gpu
@pytest.mark.parametrize("fault", ["a synchronisation", "no memory"])
def test_the_recorder_works_again_after_a_failure(fault):
    import torch

    from vllm_graft.adapters.tape import Recorder

    def fail():
        return counter.item() if fault == "a synchronisation" else counter.new_empty(2**40)

    recorder, counter = Recorder(2**24), torch.zeros(1, device="cuda")
    with pytest.raises(RuntimeError):
        recorder.record(fail)
    recorder.recover()
    assert 0 <= torch.rand(1, device="cuda").item() < 1
    tape = recorder.record(lambda: counter.add_(1) * 2)
    assert [tape.play().item() for _ in range(2)] == [2, 4]


@pytest.mark.gpu
def test_tapes_need_no_memory_beyond_the_reserve():
    import torch

    from vllm_graft.adapters.tape import Recorder

    recorder = Recorder(2**26)
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_reserved() / total)
    try:
        tape = recorder.record(lambda: torch.ones(2**22, device="cuda").cumsum(0)[-1:].clone())
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert tape.play().item() == 2**22
