# Description: With our attention kernel, make a prefix hit wait for the step that writes its keys
#  It acts only on a model that has recurrent states.
# Kind: feature
# Releases: >=0.36.0
# Upstream: none; stock's attention has no need of it
# Proof: tests/adapters/test_unwritten_keys.py::test_a_hit_waits_for_its_keys
from vllm._graft import run_stock
from vllm._graft.kernels import attach

run_stock(globals())
attach("unwritten_keys", globals())
