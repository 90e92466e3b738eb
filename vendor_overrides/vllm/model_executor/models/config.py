# Description: Change the defaults that make Qwen3.5 fast, where the user has left them unset
#  It does so only where our kernels will run, and logs each change once.
# Kind: feature
# Releases: >=0.36.0
# Upstream: none; the defaults suit this kit's kernels
# Proof: tests/adapters/test_defaults.py::test_steps_with_prompts_get_graphs
from vllm._graft import run_stock
from vllm._graft.kernels import attach

run_stock(globals())
attach("defaults", globals())
