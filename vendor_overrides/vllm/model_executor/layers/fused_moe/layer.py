# Description: Run small MoE batches on our kernels
#  Stock spends most of a small batch between launches. Ours does the router, the routed experts,
#  the gated shared expert and the sum in four overlapped ones.
# Kind: feature
# Releases: >=0.35.0
# Upstream: none; the kernels are this kit's own
# Proof: tests/adapters/test_attachment.py::test_moe_runner_offers_its_calls
from vllm._graft import run_stock
from vllm._graft.kernels import attach

run_stock(globals())
attach("moe", globals())
