#!/usr/bin/env bash
# Runs a command with the Python and the CUDA compiler of the default release's official image.
set -euo pipefail
source "$(dirname "$0")/common.sh"

install_tools() {
  say "installing the official image's Python and CUDA compiler into $1"
  from_conda_forge "$1/python" "$requirements/official-conda.txt"
  "$bootstrap/uv" pip install --quiet --python "$1/python/bin/python3" --target "$1/wheels" \
    --requirement "$requirements/official.txt"
  ln -s "$1"/wheels/nvidia/cu* "$1/cuda"
  # conda's other programs, such as ld and openssl, must not hide the system's.
  mkdir "$1/bin"
  ln -s "$1/python/bin/python3" "$1/bin"
}

check_system
use_bootstrap
tools=$cache/official-tools-$(cat "$requirements"/official{,-conda}.txt | fingerprint)
build_once "$tools" install_tools
CUDA_HOME=$tools/cuda PATH=$tools/bin:$tools/cuda/bin:$PATH exec "$@"
