# Description: Run gated-delta decode and prefill on our kernels
#  One launch (two in prefill) does the conv, the gating, the recurrence and the gated norm.
# Kind: feature
# Releases: >=0.35.0
# Upstream: none; the kernels are this kit's own
# Proof: tests/adapters/test_attachment.py::test_gated_delta_layer_offers_its_calls
from vllm._graft import run_stock
from vllm._graft.kernels import attach

run_stock(globals())
attach("gated_delta", globals())
