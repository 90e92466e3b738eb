# Description: Capture small decode graphs from our chain of kernels, and reuse a step's inputs
#  Inductor's kernels would keep ours apart, so these graphs come from the model's own Python.
#  While the same requests decode, their inputs advance by a token and are not built again.
# Kind: feature
# Upstream: none; the kernels are this kit's own
# Proof: tests/v0_22/test_attachment.py::test_only_small_full_decode_graphs_are_captured_uncompiled
from vllm._graft import run_stock
from vllm._graft.kernels import attach

run_stock(globals())
attach("v0_22.runner", globals())
