# Description: Replay the work around a small decode step from CUDA graphs
#  Stock launches it from Python on every step, which takes longer than our kernels do. The
#  sampler also moves to our kernel, and its settings from host memory to the GPU's. Drafts and
#  top logits come from small copies of the vocabulary head, and steps with prompts from
#  whole graphs.
# Kind: feature
# Releases: >=0.35.0
# Upstream: none; the replay is this kit's own
# Proof: tests/adapters/test_replay.py::test_vllms_runner_stops_running_its_python_for_equal_steps
from vllm._graft import run_stock
from vllm._graft.kernels import attach

run_stock(globals())
attach("replay", globals())
attach("sampling", globals())
attach("head_start", globals())
attach("draft_head", globals())
