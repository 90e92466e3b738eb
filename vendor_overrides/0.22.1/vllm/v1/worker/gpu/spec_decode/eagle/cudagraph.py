# Description: Warm up and capture the speculator's prefill graphs on separate attention states
#  Stock used one state of the target's for both passes. Each pass now builds its own, which also
#  refills the shared length buffers for the batch at hand, and the graph records its own planning
#  kernel. It goes with the override of `cudagraph_utils.py`.
# Kind: fix
# Upstream: https://github.com/vllm-project/vllm/pull/44253
# Proof: tests/proofs/test_speculator_capture.py::test_each_pass_has_a_state_of_its_own
from vllm._graft import run_stock

run_stock(globals())


def _build_a_state_for_each_pass(manager: type) -> None:
    import functools

    class NewStates:
        """Stock looks a descriptor up once to warm up, and once more to capture."""

        def __init__(self, builders):
            self.builders = builders

        def __getitem__(self, descriptor):
            return self.builders[descriptor]()

    stock_capture = manager.capture

    @functools.wraps(stock_capture)
    def capture(self, forward_fn, full_cg_attn_states, *args, **kwargs):
        stock_capture(self, forward_fn, NewStates(full_cg_attn_states), *args, **kwargs)

    manager.capture = capture


_build_a_state_for_each_pass(globals()["PrefillEagleCudaGraphManager"])
