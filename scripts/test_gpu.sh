#!/usr/bin/env bash
# Runs the GPU's tests, then our kernels under the sanitizers. The arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/common.sh"
cd "$repo"

[[ $(python3 scripts/harness/host.py) == hopper ]] || die "these tests need a Hopper GPU"
command -v compute-sanitizer >/dev/null ||
  die "compute-sanitizer is not on PATH. It comes with NVIDIA's CUDA toolkit."

python3 -m pytest -m gpu "$@"
# torch's cache would hide an access past a tensor's end. The largest cases take too long here.
for tool in memcheck racecheck; do
  say "compute-sanitizer's $tool"
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$tool" --error-exitcode 1 \
    --kernel-name kns=graft python3 -m pytest -m gpu tests/kernels \
    -k "cuda and not 248320 and not widened and not shapes and not drift and not (norms and block)"
done
