# Description: Keep FlashAttention's buffers small in steps with prompts
#  With graphs for large steps, stock allocates 32 splits for each, though attention runs outside
#  those graphs. That takes 4 GiB from the cache, and has run a server out of memory.
# Kind: feature
# Releases: >=0.36.0
# Upstream: not submitted
# Proof: tests/adapters/test_attention.py::test_only_decode_graphs_fix_the_number_of_splits
from vllm._graft import run_stock
from vllm._graft.kernels import attach

run_stock(globals())
attach("attention", globals())
