# Description: Give the speculator a way to build attention state, not the state of a captured graph
#  FlashMLA plans on its first call and marks its metadata ready. Under capture the planning kernel
#  is only recorded, so the state that `capture` returned claimed a plan that nothing had computed,
#  and the speculator's eager warm-up ran on it. `capture` now returns a builder for each batch
#  descriptor. It goes with the override of `spec_decode/eagle/cudagraph.py`.
# Kind: fix
# Upstream: https://github.com/vllm-project/vllm/pull/44253
# Proof: tests/proofs/test_speculator_capture.py::test_warm_up_reads_a_plan_that_was_computed
from vllm._graft import run_stock

run_stock(globals())


def _return_state_builders(manager: type) -> None:
    import functools

    stock_capture = manager.capture

    @functools.wraps(stock_capture, assigned=("__name__", "__qualname__"))
    def capture(self, create_forward_fn, *args, **kwargs):
        """Capture the graphs. Returns, for each descriptor, a function that builds a new state."""

        def build_state(descriptor):
            _, state = create_forward_fn(descriptor)
            return state

        captured = stock_capture(self, create_forward_fn, *args, **kwargs)
        return {descriptor: functools.partial(build_state, descriptor) for descriptor in captured}

    manager.capture = capture


_return_state_builders(globals()["CudaGraphManager"])
