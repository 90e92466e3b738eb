# Description: Choose our kernels or stock code for each layer once its weights are loaded
#  The log says which runs and why, and VLLM_GRAFT_KERNELS=require refuses to start on stock code.
# Kind: feature
# Releases: >=0.35.0
# Upstream: none; the kernels are this kit's own
# Proof: tests/adapters/test_attachment.py::test_loading_a_model_says_why_stock_code_runs
from vllm._graft import run_stock
from vllm._graft.kernels import attach

run_stock(globals())
attach("binding", globals())
