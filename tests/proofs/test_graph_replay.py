"""A decode step that was captured for a full batch, replayed with fewer requests than before.

Model Runner V2's own `prepare_inputs` writes the lengths. A GPU replays a real CUDA graph. The CPU
repeats the calls on the tensors that they were captured with, which is all that a graph keeps.
"""

import dataclasses
from types import SimpleNamespace

import pytest

from tests.proofs.attention import SplitAttention
from tests.proofs.recurrent import ConvUpdate, Recurrent, SigmoidGating
from tests.proofs.support import DEVICE, ints, kernel_proof, torch

pytestmark = kernel_proof(">=0.22.1")

COMPUTED = [9, 4, 17, 30]  # The tokens that each request has before its step.
ROWS, REMAINING = len(COMPUTED), 2


@pytest.fixture
def prepare(monkeypatch):
    """Has the runner prepare a step of its first requests, padded to a graph of ROWS."""
    import numpy as np
    from vllm.config import CUDAGraphMode
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.worker.gpu import model_runner
    from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
    from vllm.v1.worker.gpu.input_batch import InputBuffers

    if DEVICE == "cpu":
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    # A runner with no model: only what `prepare_inputs` reads.
    runner = SimpleNamespace(
        device=torch.device(DEVICE),
        max_num_reqs=ROWS,
        input_buffers=InputBuffers(ROWS, ROWS, torch.device(DEVICE)),
        req_states=SimpleNamespace(
            req_id_to_index={str(row): row for row in range(ROWS)},
            num_computed_tokens=SimpleNamespace(gpu=ints(COMPUTED)),
            num_computed_tokens_np=np.array(COMPUTED, np.int32),
            prefill_len=SimpleNamespace(gpu=ints([1] * ROWS)),
            is_prefilling=lambda rows: np.zeros(len(rows), bool),
            last_sampled_tokens=torch.zeros(ROWS, 1, dtype=torch.int64),
            draft_tokens=torch.zeros(ROWS, 0, dtype=torch.int64),
        ),
        model_state=SimpleNamespace(num_new_sampled_tokens_per_step=1),
        model_config=SimpleNamespace(rswa_window=None),
        **dict.fromkeys(("fast_prefill", "pcp_manager", "use_dcp")),
    )
    graph = BatchExecutionDescriptor(CUDAGraphMode.FULL, num_tokens=ROWS, num_reqs=ROWS)

    def prepare(requests: int):
        scheduled = dataclasses.replace(
            SchedulerOutput.make_empty(),
            num_scheduled_tokens={str(row): 1 for row in range(requests)},
            total_num_scheduled_tokens=requests,
        )
        arguments = (scheduled, graph)
        if hasattr(model_runner, "BatchReqState"):
            state = dict.fromkeys(model_runner.BatchReqState._fields) | {
                "req_ids": list(scheduled.num_scheduled_tokens),
                "num_scheduled_tokens": np.ones(requests, np.int32),
                "num_tokens": requests,
                "idx_mapping_np": np.arange(requests),
            }
            arguments = (scheduled, model_runner.BatchReqState(**state), graph, 0)
        with torch.device("cpu"):  # As in a worker, which names the device where it wants it.
            return model_runner.GPUModelRunner.prepare_inputs(runner, *arguments)

    return prepare


def capture(step):
    """Runs `step`, and returns a function that replays it and gives its output."""
    step()
    if DEVICE == "cpu":
        return step
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = step()

    def replay():
        graph.replay()
        return output

    return replay


def test_the_captured_lengths_are_padded(prepare):
    captured = prepare(ROWS)
    assert captured.seq_lens.tolist() == [10, 5, 18, 31]
    prepare(REMAINING)
    assert captured.query_start_loc.tolist() == [0, 1, 2, 2, 2]
    assert captured.seq_lens.tolist() == [10, 5, 0, 0]


def test_attention_keeps_nothing_of_the_requests_that_left(prepare):
    captured, attention = prepare(ROWS), SplitAttention(ROWS, ROWS)
    query = torch.randn(ROWS, attention.HEADS, attention.SIZE)
    replay = capture(lambda: attention.step(query, captured.query_start_loc, captured.seq_lens))

    prepare(REMAINING)
    query.normal_()[REMAINING:] = torch.nan
    output = replay()
    for row in range(REMAINING):
        attention.assert_right(output, query, row, COMPUTED[row] + 1)
    assert output[REMAINING:].eq(0).all()


@pytest.mark.parametrize("kernel", [SigmoidGating, Recurrent, ConvUpdate])
def test_the_state_of_the_requests_that_left_is_untouched(prepare, kernel):
    captured, kernel = prepare(ROWS), kernel()
    tokens, accepted = torch.randn(ROWS, kernel.WIDTH), ints([1] * ROWS)
    # The slots stay stale, so that the lengths alone must keep the padding out of them.
    slots = ints([[1 + row] for row in range(ROWS)])
    replay = capture(lambda: kernel.step(tokens, captured.query_start_loc, slots, accepted))

    prepare(REMAINING)
    kernel.remember_state()
    tokens.normal_()[REMAINING:] = torch.nan
    output = replay()
    assert kernel.changed_slots() == {1, 2}
    for row in range(REMAINING):
        expected = kernel.expected(tokens[row, None], [1 + row])
        torch.testing.assert_close(output[row, None], expected, atol=1e-4, rtol=1e-4)
    # The conv works in place, so there the padding is still its input.
    assert isinstance(kernel, ConvUpdate) or output[REMAINING:].eq(0).all()
