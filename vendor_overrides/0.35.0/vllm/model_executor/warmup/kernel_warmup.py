# Description: Do not compile router kernels for batches that our MoE kernel takes
#  Stock compiles CuTe-DSL kernels for 1 to 16 tokens at every start, and no cache keeps them.
# Kind: feature
# Upstream: none; the kernels are this kit's own
# Proof: tests/adapters/test_warm_up.py::test_only_routers_that_stock_runs_are_warmed_up
from vllm._graft import run_stock
from vllm._graft.kernels import attach

run_stock(globals())
attach("warm_up", globals())
