# Description: Do not warm up stock's kernels for the MoE blocks that our kernels run
#  Stock compiles the router's CuTe-DSL kernels at every start, and at the first one about fifty
#  DeepGEMM kernels for the shared expert.
# Kind: feature
# Releases: >=0.35.0
# Upstream: none; the kernels are this kit's own
# Proof: tests/adapters/test_warm_up.py::test_a_router_is_warmed_up_only_while_stock_runs_it
from vllm._graft import run_stock
from vllm._graft.kernels import attach

run_stock(globals())
attach("warm_up", globals())
