# Description: Run the MoE block on our kernels
#  They do the router, the routed experts, the gated shared expert and the sum. Under torch.compile
#  they run inside vLLM's opaque operator.
# Kind: feature
# Upstream: none; the kernels are this kit's own
# Proof: tests/v0_22/test_attachment.py::test_moe_layer_and_its_operator_offer_their_calls
from vllm._graft import run_stock
from vllm._graft.kernels import attach

run_stock(globals())
attach("v0_22.moe", globals())
